"""Attention in Pallas TPU.

The grid runs over a list of the tiles that need work. The list is prefetched into scalar memory
and its length is the grid's, so an empty tile costs no compute, no copy and no grid step. Inside,
heads come before tokens, and the mask and the statistics lie along lanes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxtext_kernels import interpreter, limits, schedule, tiled
from maxtext_kernels.tiled import Arrays

Ref = Any
_FIRST, _LAST, _PARTIAL, _FLAGS = 1, 2, 4, 8  # An entry of the list is index * _FLAGS + flags.


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, offset: jax.Array, scale: float
) -> jax.Array:
    tiles = limits.tpu_tiles(q.shape[1], k.shape[1])
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)  # As on a v5p.
    passes = interpreter.on_this_target(forward, backward, params)
    return tiled.attention(passes, tiles, q, k, v, mask, offset, scale)


class _Visit(NamedTuple):
    """What one grid step works on."""

    row: Any
    head: Any
    query_tile: Any
    key_tile: Any
    is_first: Any  # Of the steps that add to the same results.
    is_last: Any
    is_partial: Any


@dataclasses.dataclass(frozen=True)
class _Walk:
    """An order of tiles: by queries, for each head; or by keys, for each key-value head."""

    by_keys: bool
    q_shape: tuple[int, ...]  # [B, H, T, D]
    k_shape: tuple[int, ...]
    interpret: Any

    @property
    def tiles(self) -> tuple[int, int]:
        return limits.tpu_tiles(self.q_shape[2], self.k_shape[2])

    @property
    def group(self) -> int:
        return self.q_shape[1] // self.k_shape[1]

    def entries(self, mask: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        kinds = schedule.tile_kinds(mask, offset, self.q_shape[2], *self.tiles)
        kinds = kinds.swapaxes(1, 2) if self.by_keys else kinds
        needed = kinds != schedule.EMPTY
        # Results that nothing adds to must still be written: they get one tile, wholly masked.
        needed |= ~needed.any(-1, keepdims=True) & (jnp.arange(kinds.shape[-1]) == 0)
        so_far = needed.cumsum(-1)
        flags = (so_far == 1) * _FIRST + (so_far == so_far[..., -1:]) * _LAST
        flags += (kinds != schedule.FULL) * _PARTIAL
        indices, count = schedule.visits(needed)
        return indices * _FLAGS + flags.ravel()[indices].astype(jnp.int32), count

    def visit(self, head: Any, step: Any, member: Any, entries: Ref) -> _Visit:
        """`member` counts the query heads of a group when walking by keys, and is 0 otherwise."""
        counts = self.q_shape[2] // self.tiles[0], self.k_shape[2] // self.tiles[1]
        outer_count, inner_count = counts[::-1] if self.by_keys else counts
        entry, members = entries[step], self.group if self.by_keys else 1
        index, inner = _divide(jax.lax.div(entry, _FLAGS), inner_count)
        row, outer = _divide(index, outer_count)
        query_tile, key_tile = (inner, outer) if self.by_keys else (outer, inner)
        is_first = (entry & _FIRST != 0) & (member == 0)
        is_last = (entry & _LAST != 0) & (member == members - 1)
        is_partial = entry & _PARTIAL != 0
        return _Visit(
            row, head * members + member, query_tile, key_tile, is_first, is_last, is_partial
        )

    def spec(self, role: str) -> pl.BlockSpec:
        (query_tile, key_tile), size = self.tiles, self.q_shape[3]

        def index(head: Any, step: Any, member: Any, entries: Ref, _: Ref) -> tuple[Any, ...]:
            at = self.visit(head, step, member, entries)
            return {
                "q": (at.row, at.head, at.query_tile, 0),
                "k": (at.row, jax.lax.div(at.head, self.group), at.key_tile, 0),
                "s": (at.row, at.head, 0, at.query_tile),
                "m": (at.row, 0, 0, at.key_tile),
            }[role]

        block = {
            "q": (query_tile, size),
            "k": (key_tile, size),
            "s": (1, query_tile),
            "m": (1, key_tile),
        }[role]
        return pl.BlockSpec((None, None, *block), index)

    def run(
        self,
        kernel: Callable[..., None],
        mask: jax.Array,
        offset: jax.Array,
        operands: Sequence[tuple[str, jax.Array]],
        results: Sequence[tuple[str, jax.Array]],
        scratch: Sequence[tuple[int, int]],
    ) -> Arrays:
        """Each array has a role: laid out as "q", as "k", or as a "s"tatistic of each query.

        The kernel is given the visit, a function that masks scores, and then the blocks.
        """

        def body(entries: Ref, offsets: Ref, ends: Ref, *blocks: Ref) -> None:
            at = self.visit(pl.program_id(0), pl.program_id(1), pl.program_id(2), entries)
            kernel(at, functools.partial(self._masked, at, offsets, ends), *blocks)

        entries, count = self.entries(mask, offset)
        heads = self.k_shape[1] if self.by_keys else self.q_shape[1]
        call = pl.pallas_call(
            body,
            [jax.ShapeDtypeStruct.like(x) for _, x in results],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(heads, count, self.q_shape[1] // heads),
                in_specs=[self.spec("m"), *(self.spec(role) for role, _ in operands)],
                out_specs=[self.spec(role) for role, _ in results],
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
            ),
            compiler_params=pltpu.CompilerParams(("parallel", "arbitrary", "arbitrary")),
            interpret=self.interpret or False,
            name=f"attention{getattr(kernel, 'func', kernel).__name__}",
        )
        return call(entries, offset, mask[:, None, None], *(x for _, x in operands))

    def _masked(self, at: _Visit, offsets: Ref, ends: Ref, scores: jax.Array) -> jax.Array:
        """Scores are [key, query] when walking by keys, so that no operand needs transposing."""
        query_axis, (query_tile, key_tile) = int(self.by_keys), self.tiles
        iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32, scores.shape)
        position = offsets[at.row] + at.query_tile * query_tile + iota(query_axis)
        key = at.key_tile * key_tile + iota(1 - query_axis)
        end = _transposed(ends[...]) if self.by_keys else ends[...]
        return jnp.where(schedule.visible(position, key, end), scores, -jnp.inf)


def _divide(x: Any, by: int) -> tuple[Any, Any]:
    return jax.lax.div(x, by), jax.lax.rem(x, by)  # Python's operators would handle signs too.


def _transposed(vector: jax.Array) -> jax.Array:
    """A [1, n] as [n, 1], or the reverse. The transpose unit takes whole registers."""
    if vector.shape[0] == 1:
        return jnp.broadcast_to(vector, (limits.TPU_LANES, vector.shape[1])).T[:, :1]
    return jnp.broadcast_to(vector, (vector.shape[0], limits.TPU_LANES)).T[:1]


def _product(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    # A higher default precision is for float32 alone: the compiler refuses it with bfloat16.
    precision = jax.lax.Precision.DEFAULT if b.dtype == jnp.bfloat16 else None
    axes = ((1,), (b_axis,)), ((), ())
    return jax.lax.dot_general(a.astype(b.dtype), b, axes, precision, jnp.float32)


def _for_this_kind(at: _Visit, masked: Callable[..., Any], work: Callable[..., None]) -> None:
    pl.when(at.is_partial)(lambda: work(masked))
    pl.when(jnp.logical_not(at.is_partial))(lambda: work(lambda scores: scores))


def _out(scale: float, at: _Visit, masked: Callable[..., Any], *blocks: Ref) -> None:
    q, k, v, out, logsumexp, weighted, total, maximum = blocks

    @pl.when(at.is_first)
    def _start() -> None:
        weighted[...], total[...] = jnp.zeros_like(weighted), jnp.zeros_like(total)
        maximum[...] = jnp.full_like(maximum, tiled.NO_MAXIMUM)

    def add_tile(masked: Callable[..., Any]) -> None:
        scores = masked(_product(q[...], k[...], 1) * scale)
        greatest = jnp.maximum(maximum[...], scores.max(1, keepdims=True))
        weights, factor = jnp.exp(scores - greatest), jnp.exp(maximum[...] - greatest)
        total[...] = total[...] * factor + weights.sum(1, keepdims=True)
        weighted[...] = weighted[...] * factor + _product(weights, v[...], 0)
        maximum[...] = greatest

    _for_this_kind(at, masked, add_tile)

    @pl.when(at.is_last)
    def _finish() -> None:
        unseen = total[...] == 0
        out[...] = (weighted[...] / jnp.where(unseen, 1, total[...])).astype(out.dtype)
        logsumexp[...] = _transposed(jnp.where(unseen, 0, maximum[...] + jnp.log(total[...])))


def _d_queries(scale: float, at: _Visit, masked: Callable[..., Any], *blocks: Ref) -> None:
    q, k, v, d_out, logsumexp, mean, d_q, d_q_sum, logsumexp_column, mean_column = blocks

    @pl.when(at.is_first)
    def _start() -> None:
        d_q_sum[...] = jnp.zeros_like(d_q_sum)
        logsumexp_column[...] = _transposed(logsumexp[...])
        mean_column[...] = _transposed(mean[...])

    def add_tile(masked: Callable[..., Any]) -> None:
        weights = jnp.exp(masked(_product(q[...], k[...], 1) * scale) - logsumexp_column[...])
        d_scores = weights * (_product(d_out[...], v[...], 1) - mean_column[...])
        d_q_sum[...] += _product(d_scores, k[...], 0)

    _for_this_kind(at, masked, add_tile)

    @pl.when(at.is_last)
    def _finish() -> None:
        d_q[...] = (d_q_sum[...] * scale).astype(d_q.dtype)


def _d_keys(scale: float, at: _Visit, masked: Callable[..., Any], *blocks: Ref) -> None:
    q, k, v, d_out, logsumexp, mean, d_k, d_v, d_k_sum, d_v_sum = blocks

    @pl.when(at.is_first)
    def _start() -> None:
        d_k_sum[...], d_v_sum[...] = jnp.zeros_like(d_k_sum), jnp.zeros_like(d_v_sum)

    def add_tile(masked: Callable[..., Any]) -> None:
        weights = jnp.exp(masked(_product(k[...], q[...], 1) * scale) - logsumexp[...])
        d_scores = weights * (_product(v[...], d_out[...], 1) - mean[...])
        d_v_sum[...] += _product(weights, d_out[...], 0)
        d_k_sum[...] += _product(d_scores, q[...], 0)

    _for_this_kind(at, masked, add_tile)

    @pl.when(at.is_last)
    def _finish() -> None:
        d_k[...] = (d_k_sum[...] * scale).astype(d_k.dtype)
        d_v[...] = d_v_sum[...].astype(d_v.dtype)


def forward(interpret: Any, scale: float, *operands: jax.Array) -> Arrays:
    (q, k, v), masking = (x.swapaxes(1, 2) for x in operands[:3]), operands[3:]
    walk = _Walk(False, q.shape, k.shape, interpret)
    column = walk.tiles[0], 1
    out, logsumexp = walk.run(
        functools.partial(_out, scale),
        masking[0],
        masking[1],
        operands=[("q", q), ("k", k), ("k", v)],
        results=[("q", q), ("s", tiled.like_statistics(operands[0])[:, :, None])],
        scratch=[(walk.tiles[0], q.shape[3]), column, column],
    )
    return out.swapaxes(1, 2), logsumexp[:, :, 0]


def backward(interpret: Any, scale: float, *operands: jax.Array) -> Arrays:
    q, k, v, d_out = (x.swapaxes(1, 2) for x in (*operands[:3], operands[-1]))
    mask, offset, *statistics = operands[3:-1]
    blocks = [("q", q), ("k", k), ("k", v), ("q", d_out)]
    blocks += [("s", x[:, :, None]) for x in statistics]
    by_queries, by_keys = (_Walk(by_keys, q.shape, k.shape, interpret) for by_keys in (False, True))
    (query_tile, key_tile), size = by_keys.tiles, q.shape[3]
    sums = [(query_tile, size), (query_tile, 1), (query_tile, 1)]
    d_q = by_queries.run(
        functools.partial(_d_queries, scale), mask, offset, blocks, blocks[:1], sums
    )
    sums = [(key_tile, size)] * 2
    d_kv = by_keys.run(functools.partial(_d_keys, scale), mask, offset, blocks, blocks[1:3], sums)
    return tuple(x.swapaxes(1, 2) for x in (*d_q, *d_kv))
