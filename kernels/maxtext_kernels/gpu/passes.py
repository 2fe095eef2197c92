"""The three kernels. Exponentials are in base 2, the hardware's, and so is the logsumexp.

The backward pass has one kernel that owns queries and one that owns keys. One kernel could do
with five products of a tile where these make seven, but it would add to d_q in no fixed order.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxtext_kernels import schedule, tiled
from maxtext_kernels.gpu import pipeline
from maxtext_kernels.gpu.pipeline import MATRIX, ONE_A_COLUMN, ONE_A_ROW, OWN, TILE, Block, Ref
from maxtext_kernels.tiled import Arrays

# Four matrices of sums must fit in a thread's registers.
_QUERIES_PAST_KEYS = 64


def _dots(*pairs: tuple[Ref, Ref]) -> list[jax.Array]:
    """Each owned tile against a streamed one. All are issued before any is awaited."""

    def multiply(*sums: Ref) -> list[jax.Array]:
        for total, (owned, streamed) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, owned, streamed.transpose((1, 0)))
        return [total[...] for total in sums]

    return pl.run_scoped(multiply, *(plgpu.ACC((OWN, b.shape[0])) for _, b in pairs))


def _both_dots(first: tuple[Ref, Ref], second: tuple[Ref, Ref], masked: Any) -> list[jax.Array]:
    """Masking comes between the two, as it would not fit in the registers beside both results."""
    return [masked(*_dots(first)), *_dots(second)] if masked else _dots(first, second)


def _add_products(interpret: Any, *triples: tuple[jax.Array, jax.Array, Ref]) -> list[jax.Array]:
    """Each `total + weights @ streamed`, with the weights staying in registers."""
    totals = [total for total, _, _ in triples]
    pairs = [(weights.astype(streamed.dtype), streamed) for _, weights, streamed in triples]
    if interpret and jax.__version_info__ < (0, 12):  # Its wgmma takes no operand in registers.
        products = (jnp.dot(a, b[...], preferred_element_type=jnp.float32) for a, b in pairs)
        return list(map(jnp.add, totals, products))

    def multiply(sums: list[Ref]) -> None:
        for total, pair in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, *pair)

    return pl.run_state(multiply)(list(map(plgpu.ACC.init, totals)))


def _full(shape: tuple[int, ...], value: float = 0) -> jax.Array:
    layout = MATRIX if len(shape) == 2 else ONE_A_ROW
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _spread(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, like.shape, [axis]), MATRIX)


def _load(ref: Ref, axis: int) -> jax.Array:
    """One number for each row (axis 0) or each column of the scores."""
    return plgpu.load(ref, layout=(ONE_A_ROW, ONE_A_COLUMN)[axis], optimized=False)


def _masked(block: Block, step: Any, scores: jax.Array, key_axis: int) -> jax.Array:
    mask, offset = block.others[:2]
    firsts = block.first, block.first_streamed(step)
    first_key, first_position = firsts[key_axis], firsts[1 - key_axis] + offset[block.row]
    iota = functools.partial(plgpu.broadcasted_iota, jnp.int32, scores.shape, layout=MATRIX)
    ends = _load(mask.at[block.row, pl.ds(first_key, scores.shape[key_axis])], key_axis)
    position, key = iota(1 - key_axis) + first_position, iota(key_axis) + first_key
    seen = schedule.visible(position, key, _spread(ends, key_axis, scores))
    return jnp.where(seen, scores, -jnp.inf)


def _out(interpret: Any, scale: float, block: Block) -> None:
    (q,), scale = block.own(), scale * math.log2(math.e)

    def add_tile(step: Any, is_partial: bool, sums: Arrays) -> Arrays:
        out, total, maximum = sums
        (scores,) = _dots((q, block.take(0, step)))
        block.release(0, step)
        scores = _masked(block, step, scores, 1) if is_partial else scores
        # The warpgroups take turns at the softmax, so that one is always at the tensor cores.
        block.await_turn()
        greatest = jnp.maximum(maximum, scores.max(1) * scale)
        weights = jnp.exp2(scores * scale - _spread(greatest, 0, scores))
        factor = jnp.exp2(maximum - greatest)
        total = total * factor + weights.sum(1)
        block.pass_turn()
        out *= _spread(factor, 0, out)
        (out,) = _add_products(interpret, (out, weights, block.take(1, step)))
        block.release(1, step)
        return out, total, greatest

    pl.when(block.worker == 1)(block.pass_turn)
    start = _full(q.shape), _full((OWN,)), _full((OWN,), tiled.NO_MAXIMUM)
    out, total, maximum = block.loop(add_tile, start)
    pl.when(block.worker == 0)(block.await_turn)
    unseen = total == 0
    total = jnp.where(unseen, 1.0, total)
    logsumexp = jnp.where(unseen, 0.0, maximum + jnp.log2(total))
    block.results[1][block.row, block.head, block.tokens] = logsumexp
    block.store([out * _spread(1 / total, 0, out)], [q])


def _d_queries(interpret: Any, scale: float, block: Block) -> None:
    q, d_out = block.own()
    logsumexp, mean = (
        _load(x.at[block.row, block.head, block.tokens], 0) for x in block.others[2:]
    )

    def add_tile(step: Any, is_partial: bool, d_q: jax.Array) -> jax.Array:
        k = block.take(0, step)
        masked = functools.partial(_masked, block, step, key_axis=1) if is_partial else None
        scores, d_weights = _both_dots((q, k), (d_out, block.take(1, step)), masked)
        block.release(1, step)
        weights = jnp.exp2(scores * (scale * math.log2(math.e)) - _spread(logsumexp, 0, scores))
        (d_q,) = _add_products(
            interpret, (d_q, weights * (d_weights - _spread(mean, 0, scores)), k)
        )
        block.release(0, step)
        return d_q

    block.store([block.loop(add_tile, _full(q.shape)) * scale], [q])


def _d_keys(interpret: Any, scale: float, block: Block) -> None:
    """Scores are [key, query] here, which is how both of its sums want them."""
    k, v = block.own()

    def add_tile(step: Any, is_partial: bool, sums: list[jax.Array]) -> list[jax.Array]:
        (k, v), q, d_out = block.owned(step), block.take(0, step), block.take(1, step)
        masked = functools.partial(_masked, block, step, key_axis=0) if is_partial else None
        scores, d_weights = _both_dots((k, q), (v, d_out), masked)
        logsumexp = _spread(_load(block.take(2, step), 1), 1, scores)
        weights = jnp.exp2(scores * (scale * math.log2(math.e)) - logsumexp)
        d_scores = weights * (d_weights - _spread(_load(block.take(3, step), 1), 1, scores))
        sums = _add_products(interpret, (sums[0], d_scores, q), (sums[1], weights, d_out))
        plgpu.commit_smem()  # Orders the two plain reads before the copies that overwrite them.
        for index in range(4):
            block.release(index, step)
        return sums

    d_k, d_v = block.loop(add_tile, [_full(k.shape), _full(k.shape)])
    block.store([d_k * scale, d_v], [k, v])


def forward(interpret: Any, scale: float, *operands: jax.Array) -> Arrays:
    q, k, v, mask, offset = operands
    plan = pipeline.Plan(
        owned=[q],
        streamed=[k, v],
        others=[mask, offset],
        results=[q, tiled.like_statistics(q)],
        kinds=schedule.tile_kinds(mask, offset, q.shape[1], TILE, TILE),
        stages=2,
        last_first=True,
        interpret=interpret,
    )
    return pipeline.run("attention_out", plan, functools.partial(_out, interpret, scale))


def backward(interpret: Any, scale: float, *operands: jax.Array) -> Arrays:
    q, k, v, mask, offset, logsumexp, mean, d_out = operands
    kinds = functools.partial(schedule.tile_kinds, mask, offset, q.shape[1])
    by_queries = pipeline.Plan(
        owned=[q, d_out],
        streamed=[k, v],
        others=[mask, offset, logsumexp, mean],
        results=[q],
        kinds=kinds(TILE, TILE),
        stages=2,
        last_first=True,
        interpret=interpret,
    )
    by_keys = pipeline.Plan(
        owned=[k, v],
        streamed=[q, d_out, logsumexp, mean],
        others=[mask, offset],
        results=[k, v],
        kinds=kinds(_QUERIES_PAST_KEYS, TILE).swapaxes(1, 2),
        stages=4,
        last_first=False,
        interpret=interpret,
    )
    d_q = pipeline.run(
        "attention_d_queries", by_queries, functools.partial(_d_queries, interpret, scale)
    )
    d_kv = pipeline.run("attention_d_keys", by_keys, functools.partial(_d_keys, interpret, scale))
    return *d_q, *d_kv
