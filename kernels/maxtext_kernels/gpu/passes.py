"""The Hopper kernels: one for the output, one for d_q, and one or two for d_k and d_v.

Exponentials are in base 2, the hardware's, and so is the log-sum-exp that goes from the forward
pass to the backward. `tiled` converts the caller's copy to base e.

The backward pass has one kernel that owns queries and one that owns keys. One kernel could do
with five matmuls a tile where these do seven, but it would add to d_q in no fixed order.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxtext_kernels import schedule, scores, tiled
from maxtext_kernels.gpu import pipeline
from maxtext_kernels.gpu.pipeline import MATRIX, OWN, PER_COLUMN, PER_ROW, TILE, Ref, ThreadBlock
from maxtext_kernels.operands import Gradients, Masking, Options, Results
from maxtext_kernels.tiled import Arrays

_Finish = Callable[[jax.Array], jax.Array]


class _Stream(NamedTuple):
    """The tokens in a streamed tile, and how many such tiles shared memory holds."""

    tile: int
    stages: int


class _Streams(NamedTuple):
    """The stream of each kernel, sized for 227 KiB of shared memory and 240 registers a thread."""

    out: _Stream
    d_queries: _Stream
    d_keys: Mapping[tuple[str, ...], _Stream]  # By the gradients that one kernel sums.


def _streams(head_size: int, masking: Masking, options: Options) -> _Streams:
    if head_size == 128 and (options.soft_cap or masking.window):  # Either takes more registers.
        return _Streams(_Stream(64, 4), _Stream(64, 4), {("d_k", "d_v"): _Stream(32, 4)})
    if head_size <= 128:
        return _Streams(_Stream(128, 2), _Stream(128, 2), {("d_k", "d_v"): _Stream(64, 4)})
    if head_size == 192:  # With values of 128.
        return _Streams(_Stream(128, 2), _Stream(64, 3), {("d_k", "d_v"): _Stream(32, 4)})
    # One matrix of sums now takes 128 registers, so d_k and d_v get a kernel each.
    d_keys: dict[tuple[str, ...], _Stream] = {("d_k",): _Stream(32, 2), ("d_v",): _Stream(64, 2)}
    return _Streams(_Stream(64, 2), _Stream(32, 3), d_keys)


def _dots(*pairs: tuple[Ref, Ref]) -> list[jax.Array]:
    """Returns `owned @ streamed.T` for each pair. All are issued before any is awaited."""

    def multiply(*sums: Ref) -> list[jax.Array]:
        for total, (owned, streamed) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, owned, streamed.transpose((1, 0)))
        return [total[...] for total in sums]

    return pl.run_scoped(multiply, *(plgpu.ACC((OWN, b.shape[0])) for _, b in pairs))


def _both_dots(
    first: tuple[Ref, Ref], second: tuple[Ref, Ref], finish: _Finish | None
) -> list[jax.Array]:
    """Returns `_dots(first, second)`, with `finish`, if there is one, applied to the first.

    It comes between the two, as masking would not fit in the registers beside both results.
    """
    return [finish(*_dots(first)), *_dots(second)] if finish else _dots(first, second)


def _add_matmuls(interpret: Any, *triples: tuple[jax.Array, jax.Array, Ref]) -> list[jax.Array]:
    """Returns each `total + weights @ streamed`, with the weights staying in registers."""
    totals = [total for total, _, _ in triples]
    pairs = [(weights.astype(streamed.dtype), streamed) for _, weights, streamed in triples]
    if interpret and jax.__version_info__ < (0, 12):  # Its wgmma takes no operand in registers.
        matmuls = (jnp.dot(a, b[...], preferred_element_type=jnp.float32) for a, b in pairs)
        return list(map(jnp.add, totals, matmuls))

    def multiply(sums: list[Ref]) -> None:
        for total, pair in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, *pair)

    return pl.run_state(multiply)(list(map(plgpu.ACC.init, totals)))


def _full(shape: tuple[int, ...], value: float = 0) -> jax.Array:
    layout = MATRIX if len(shape) == 2 else PER_ROW
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _spread(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, like.shape, [axis]), MATRIX)


def _load(ref: Ref, axis: int) -> jax.Array:
    """Loads one number for each row (axis 0) or each column of the scores."""
    return plgpu.load(ref, layout=(PER_ROW, PER_COLUMN)[axis], optimized=False)


def _masked(block: ThreadBlock, step: Any, dots: jax.Array, key_axis: int) -> jax.Array:
    """Sets the dots that are not seen to -inf. Keys lie along `key_axis`."""
    firsts, query_axis = (block.first, block.first_streamed(step)), 1 - key_axis
    first_position = firsts[query_axis] + block.others["offset"][block.row]

    def along(axis: int, ref: Ref) -> jax.Array:
        tokens = pl.ds(firsts[axis], dots.shape[axis])
        return _spread(_load(ref.at[block.row, tokens], axis), axis, dots)

    of_queries, of_keys = (functools.partial(along, axis) for axis in (query_axis, key_axis))
    ends = of_keys(block.others["ends"])  # Loaded any later, they would spill a register.
    iota = functools.partial(plgpu.broadcasted_iota, jnp.int32, dots.shape, layout=MATRIX)
    position, key = iota(query_axis) + first_position, iota(key_axis) + firsts[key_axis]
    seen = schedule.visible(position, key, ends)
    seen = schedule.within_window(seen, block.others, of_queries, of_keys)
    return jnp.where(seen, dots, -jnp.inf)


def _cap_and_mask(
    options: Options, block: ThreadBlock, step: Any, is_partial: bool, key_axis: int
) -> _Finish | None:
    """Returns the function that caps and masks this step's dots, or None if they need neither."""

    def finish(dots: jax.Array) -> jax.Array:
        dots = scores.capped(dots, options)
        return _masked(block, step, dots, key_axis) if is_partial else dots

    return finish if is_partial or options.soft_cap else None


def _out(interpret: Any, options: Options, block: ThreadBlock) -> None:
    """Computes the output and the log-sum-exp of a block's queries, by online softmax."""
    (q,), scale = block.own(), scores.unit(options) * math.log2(math.e)

    def add_tile(step: Any, is_partial: bool, sums: Arrays) -> Arrays:
        out, total, maximum = sums
        # Only the widest heads have more descriptors than there are registers to keep them in.
        (queries,) = block.owned(step) if q.shape[1] > 128 else (q,)
        (dots,) = _dots((queries, block.take(0, step)))
        block.release(0, step)
        if finish := _cap_and_mask(options, block, step, is_partial, key_axis=1):
            dots = finish(dots)
        # The warpgroups take turns at the softmax, so that one is always at the tensor cores.
        block.await_turn()
        greatest = jnp.maximum(maximum, dots.max(1) * scale)
        weights = jnp.exp2(dots * scale - _spread(greatest, 0, dots))
        factor = jnp.exp2(maximum - greatest)
        total = total * factor + weights.sum(1)
        block.pass_turn()
        out *= _spread(factor, 0, out)
        (out,) = _add_matmuls(interpret, (out, weights, block.take(1, step)))
        block.release(1, step)
        return out, total, greatest

    pl.when(block.worker == 1)(block.pass_turn)
    start = _full((OWN, block.results[0].shape[3])), _full((OWN,)), _full((OWN,), tiled.NO_MAXIMUM)
    out, total, maximum = block.loop(add_tile, start)
    pl.when(block.worker == 0)(block.await_turn)
    unseen = total == 0
    total = jnp.where(unseen, 1.0, total)
    logsumexp = jnp.where(unseen, 0.0, maximum + jnp.log2(total))
    block.results[1][block.row, block.head, block.tokens] = logsumexp
    block.store([out * _spread(1 / total, 0, out)], [q])


def _d_queries(interpret: Any, options: Options, block: ThreadBlock) -> None:
    """Computes d_q for a block's queries."""
    scale = scores.unit(options) * math.log2(math.e)
    owned = block.own()
    shape = owned[0].shape
    logsumexp, mean = (
        _load(block.others[name].at[block.row, block.head, block.tokens], 0)
        for name in ("logsumexp", "mean")
    )

    def add_tile(step: Any, is_partial: bool, d_q: jax.Array) -> jax.Array:
        q, d_out = block.owned(step) if shape[1] > 128 else owned  # As in `_out`.
        k = block.take(0, step)
        finish = _cap_and_mask(options, block, step, is_partial, key_axis=1)
        dots, d_weights = _both_dots((q, k), (d_out, block.take(1, step)), finish)
        block.release(1, step)
        weights = jnp.exp2(dots * scale - _spread(logsumexp, 0, dots))
        d_scores = weights * (d_weights - _spread(mean, 0, dots))
        (d_q,) = _add_matmuls(interpret, (d_q, scores.through_cap(d_scores, dots, options), k))
        block.release(0, step)
        return d_q

    block.store([block.loop(add_tile, _full(shape)) * options.scale], owned)


def _d_keys(interpret: Any, options: Options, wanted: tuple[str, ...], block: ThreadBlock) -> None:
    """Computes d_k, d_v or both for a block's keys. Scores are [key, query], as both sums need.

    Only d_k needs the block to own v, and `mean` to be streamed.
    """
    scale, needs_d_k = scores.unit(options) * math.log2(math.e), "d_k" in wanted
    owned = block.own()

    def add_tile(step: Any, is_partial: bool, sums: list[jax.Array]) -> list[jax.Array]:
        (k, *v), q, d_out = block.owned(step), block.take(0, step), block.take(1, step)
        finish = _cap_and_mask(options, block, step, is_partial, key_axis=0)
        if needs_d_k:
            dots, d_weights = _both_dots((k, q), (v[0], d_out), finish)
        else:
            (dots,) = _dots((k, q))
            dots = finish(dots) if finish else dots
        logsumexp = _spread(_load(block.take(2, step), 1), 1, dots)
        weights = jnp.exp2(dots * scale - logsumexp)
        factors = {"d_v": (weights, d_out)}
        if needs_d_k:
            mean = _spread(_load(block.take(3, step), 1), 1, dots)
            factors["d_k"] = scores.through_cap(weights * (d_weights - mean), dots, options), q
        triples = ((total, *factors[name]) for name, total in zip(wanted, sums, strict=True))
        sums = _add_matmuls(interpret, *triples)
        plgpu.commit_smem()  # Orders the plain reads before the copies that overwrite them.
        for index in range(4 if needs_d_k else 3):
            block.release(index, step)
        return sums

    sums = block.loop(add_tile, [_full((OWN, result.shape[3])) for result in block.results])
    block.store([sums[0] * options.scale, *sums[1:]] if needs_d_k else sums, owned)


def _named(masking: Masking, q: jax.Array) -> dict[str, jax.Array]:
    """Returns the arrays that `_masked` reads from global memory."""
    return schedule.mask_arrays(masking, q.shape[1]) | {"offset": masking.offset}


def forward(
    interpret: Any, q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Runs the forward kernel on whole tiles. `interpret` is None or the interpreter's settings."""
    stream = _streams(q.shape[3], masking, options).out
    plan = pipeline.Plan(
        owned=[q],
        streamed=[k, v],
        others=_named(masking, q),
        results=tiled.forward_templates(q, v),
        kinds=schedule.tile_kinds(masking, q.shape[1], TILE, stream.tile),
        stages=stream.stages,
        last_first=True,
        interpret=interpret,
    )
    out, logsumexp = pipeline.run(
        "attention_out", plan, functools.partial(_out, interpret, options)
    )
    return Results(out, logsumexp)


def backward(
    interpret: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    results: Results,
    cotangents: Results,
) -> Gradients:
    """Runs the backward kernels on whole tiles: one for d_q, and one or two for d_k and d_v."""
    d_out, logsumexp = cotangents.out, results.logsumexp
    mean = tiled.softmax_mean(results, cotangents)
    kinds = functools.partial(schedule.tile_kinds, masking, q.shape[1])
    streams = _streams(q.shape[3], masking, options)
    by_queries = pipeline.Plan(
        owned=[q, d_out],
        streamed=[k, v],
        others=_named(masking, q) | {"logsumexp": logsumexp, "mean": mean},
        results=[q],
        kinds=kinds(TILE, streams.d_queries.tile),
        stages=streams.d_queries.stages,
        last_first=True,
        interpret=interpret,
    )
    gradients = pipeline.run(
        "attention_d_queries", by_queries, functools.partial(_d_queries, interpret, options)
    )
    for wanted, stream in streams.d_keys.items():
        needs_d_k = "d_k" in wanted
        by_keys = pipeline.Plan(
            owned=[k, v] if needs_d_k else [k],
            streamed=[q, d_out, logsumexp, mean] if needs_d_k else [q, d_out, logsumexp],
            others=_named(masking, q),
            results=[k if name == "d_k" else v for name in wanted],
            kinds=kinds(stream.tile, TILE).swapaxes(1, 2),
            stages=stream.stages,
            last_first=False,
            interpret=interpret,
        )
        name = "attention_d_keys" if needs_d_k else "attention_d_values"
        gradients += pipeline.run(
            name, by_keys, functools.partial(_d_keys, interpret, options, wanted)
        )
    return Gradients(*gradients)
