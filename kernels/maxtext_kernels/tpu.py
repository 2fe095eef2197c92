"""The TPU backend, in Pallas.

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
from maxtext_kernels.operands import Gradients, Masking, Options, Results
from maxtext_kernels.target import current_target
from maxtext_kernels.tiled import Arrays

Ref = Any
_FIRST, _LAST, _PARTIAL, _FLAGS = 1, 2, 4, 8  # An entry of the list is index * _FLAGS + flags.
_TILE_WITHIN_DEFAULT_VMEM = 512
# A generous count of a kernel's intermediate values that are as large as its scores: those, the
# weights, the gradients of both, the mask's three operands, and copies in bfloat16.
_LIVE_TILES = 10


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp from the TPU kernels, which a CPU interprets."""
    greatest = limits.tpu_max_tile(current_target())
    query_tile, key_tile = (tiled.tile_size(x.shape[1], limits.TPU_LANES, greatest) for x in (q, k))
    tiles = query_tile, key_tile
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)  # As on a v5p.
    passes = interpreter.on_this_target(forward, backward, params, tiles=tiles)
    return tiled.padded_attention(passes, tiles, q, k, v, masking, options)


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
    tiles: tuple[int, int]  # The queries and the keys in a tile.
    interpret: Any

    @property
    def group(self) -> int:
        return self.q_shape[1] // self.k_shape[1]

    def entries(self, masking: Masking) -> tuple[jax.Array, jax.Array]:
        """Returns the list of tiles to visit, each with its flags, and its length."""
        kinds = schedule.tile_kinds(masking, self.q_shape[2], *self.tiles)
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
        """Decodes a grid index into the tile that it works on.

        `member` counts the query heads of a group when walking by keys, and is 0 otherwise.
        """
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
        """Returns the block of an array with this role (see `run`); "m" is the mask."""

        def index(head: Any, step: Any, member: Any, entries: Ref, _: Ref) -> tuple[Any, ...]:
            at = self.visit(head, step, member, entries)
            return {
                "q": (at.row, at.head, at.query_tile, 0),
                "k": (at.row, jax.lax.div(at.head, self.group), at.key_tile, 0),
                "s": (at.row, at.head, 0, at.query_tile),
                "m": (at.row, 0, 0, at.key_tile),
            }[role]

        return pl.BlockSpec((None, None, *self._block(role)), index)

    def _block(self, role: str) -> tuple[int, int]:
        (query_tile, key_tile), size = self.tiles, self.q_shape[3]
        return {
            "q": (query_tile, size),
            "k": (key_tile, size),
            "s": (1, query_tile),
            "m": (1, key_tile),
        }[role]

    def run(
        self,
        kernel: Callable[..., None],
        masking: Masking,
        operands: Sequence[tuple[str, jax.Array]],
        results: Sequence[tuple[str, jax.Array]],
        scratch: Sequence[tuple[int, int]],
    ) -> Arrays:
        """Runs a kernel over the list of tiles, and returns arrays shaped like `results`.

        Each array has a role: "q" is [B, H, T, D], "k" is [B, K, S, D], and "s", a statistic of
        each query, is [B, H, 1, T]. `scratch` has the shapes of float32 buffers in VMEM.
        The kernel is given the visit, a function that masks scores, and then the blocks.
        """

        def body(entries: Ref, offsets: Ref, ends: Ref, *blocks: Ref) -> None:
            at = self.visit(pl.program_id(0), pl.program_id(1), pl.program_id(2), entries)
            kernel(at, functools.partial(self._masked, at, offsets, ends), *blocks)

        entries, count = self.entries(masking)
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
            compiler_params=pltpu.CompilerParams(
                ("parallel", "arbitrary", "arbitrary"),
                vmem_limit_bytes=self._vmem_limit([*operands, *results], scratch),
            ),
            interpret=self.interpret or False,
            name=f"attention{getattr(kernel, 'func', kernel).__name__}",
        )
        return call(entries, masking.offset, masking.ends[:, None, None], *(x for _, x in operands))

    def _vmem_limit(
        self, arrays: Sequence[tuple[str, jax.Array]], scratch: Sequence[tuple[int, int]]
    ) -> int | None:
        """Returns the bytes of VMEM to allow a kernel, or None for the compiler's default."""
        if max(self.tiles) <= _TILE_WITHIN_DEFAULT_VMEM:
            return None
        # Each block has two buffers, so that the next one can arrive during this step.
        blocks = sum(2 * _vmem_bytes(self._block(role), x.dtype.itemsize) for role, x in arrays)
        return blocks + sum(map(_vmem_bytes, [*scratch, *[self.tiles] * _LIVE_TILES])) + 2**20

    def _masked(self, at: _Visit, offsets: Ref, ends: Ref, scores: jax.Array) -> jax.Array:
        """Scores are [key, query] when walking by keys, so that no operand needs transposing."""
        query_axis, (query_tile, key_tile) = int(self.by_keys), self.tiles
        iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32, scores.shape)
        position = offsets[at.row] + at.query_tile * query_tile + iota(query_axis)
        key = at.key_tile * key_tile + iota(1 - query_axis)
        end = _transposed(ends[...]) if self.by_keys else ends[...]
        return jnp.where(schedule.visible(position, key, end), scores, -jnp.inf)


def _vmem_bytes(shape: tuple[int, int], itemsize: int = 4) -> int:
    """Returns the size of a matrix in VMEM, where it is padded to whole registers of 8 x 128."""
    rows, columns = shape
    return (rows + -rows % 8) * (columns + -columns % limits.TPU_LANES) * itemsize


def _divide(x: Any, by: int) -> tuple[Any, Any]:
    return jax.lax.div(x, by), jax.lax.rem(x, by)  # Python's operators would handle signs too.


def _transposed(vector: jax.Array) -> jax.Array:
    """Turns [1, n] into [n, 1], or the reverse. The transpose unit takes whole registers."""
    if vector.shape[0] == 1:
        return jnp.broadcast_to(vector, (limits.TPU_LANES, vector.shape[1])).T[:, :1]
    return jnp.broadcast_to(vector, (vector.shape[0], limits.TPU_LANES)).T[:1]


def _matmul(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    # A higher default precision is for float32 alone: the compiler refuses it with bfloat16.
    precision = jax.lax.Precision.DEFAULT if b.dtype == jnp.bfloat16 else None
    axes = ((1,), (b_axis,)), ((), ())
    return jax.lax.dot_general(a.astype(b.dtype), b, axes, precision, jnp.float32)


def _scores(rows: Ref, columns: Ref, options: Options) -> jax.Array:
    return _matmul(rows[...], columns[...], 1) * options.scale


def _for_this_kind(at: _Visit, masked: Callable[..., Any], work: Callable[..., None]) -> None:
    """Calls `work` with `masked` on a partial tile, and with the identity on a full one."""
    pl.when(at.is_partial)(lambda: work(masked))
    pl.when(jnp.logical_not(at.is_partial))(lambda: work(lambda scores: scores))


def _out(
    options: Options,
    at: _Visit,
    masked: Callable[..., Any],
    q: Ref,
    k: Ref,
    v: Ref,
    out: Ref,
    logsumexp: Ref,
    weighted: Ref,
    total: Ref,
    maximum: Ref,
) -> None:
    """Adds one tile to the online softmax of its queries. The last three refs are scratch."""

    @pl.when(at.is_first)
    def _start() -> None:
        weighted[...], total[...] = jnp.zeros_like(weighted), jnp.zeros_like(total)
        maximum[...] = jnp.full_like(maximum, tiled.NO_MAXIMUM)

    def add_tile(masked: Callable[..., Any]) -> None:
        scores = masked(_scores(q, k, options))
        greatest = jnp.maximum(maximum[...], scores.max(1, keepdims=True))
        weights, factor = jnp.exp(scores - greatest), jnp.exp(maximum[...] - greatest)
        total[...] = total[...] * factor + weights.sum(1, keepdims=True)
        weighted[...] = weighted[...] * factor + _matmul(weights, v[...], 0)
        maximum[...] = greatest

    _for_this_kind(at, masked, add_tile)

    @pl.when(at.is_last)
    def _finish() -> None:
        unseen = total[...] == 0
        out[...] = (weighted[...] / jnp.where(unseen, 1, total[...])).astype(out.dtype)
        logsumexp[...] = _transposed(jnp.where(unseen, 0, maximum[...] + jnp.log(total[...])))


def _d_queries(
    options: Options,
    at: _Visit,
    masked: Callable[..., Any],
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    logsumexp: Ref,
    mean: Ref,
    d_q: Ref,
    d_q_sum: Ref,
    logsumexp_column: Ref,
    mean_column: Ref,
) -> None:
    """Adds one tile to d_q. The last three refs are scratch."""

    @pl.when(at.is_first)
    def _start() -> None:
        d_q_sum[...] = jnp.zeros_like(d_q_sum)
        logsumexp_column[...] = _transposed(logsumexp[...])
        mean_column[...] = _transposed(mean[...])

    def add_tile(masked: Callable[..., Any]) -> None:
        weights = jnp.exp(masked(_scores(q, k, options)) - logsumexp_column[...])
        d_scores = weights * (_matmul(d_out[...], v[...], 1) - mean_column[...])
        d_q_sum[...] += _matmul(d_scores, k[...], 0)

    _for_this_kind(at, masked, add_tile)

    @pl.when(at.is_last)
    def _finish() -> None:
        d_q[...] = (d_q_sum[...] * options.scale).astype(d_q.dtype)


def _d_keys(
    options: Options,
    at: _Visit,
    masked: Callable[..., Any],
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    logsumexp: Ref,
    mean: Ref,
    d_k: Ref,
    d_v: Ref,
    d_k_sum: Ref,
    d_v_sum: Ref,
) -> None:
    """Adds one tile to d_k and d_v. The last two refs are scratch."""

    @pl.when(at.is_first)
    def _start() -> None:
        d_k_sum[...], d_v_sum[...] = jnp.zeros_like(d_k_sum), jnp.zeros_like(d_v_sum)

    def add_tile(masked: Callable[..., Any]) -> None:
        weights = jnp.exp(masked(_scores(k, q, options)) - logsumexp[...])
        d_scores = weights * (_matmul(v[...], d_out[...], 1) - mean[...])
        d_v_sum[...] += _matmul(weights, d_out[...], 0)
        d_k_sum[...] += _matmul(d_scores, q[...], 0)

    _for_this_kind(at, masked, add_tile)

    @pl.when(at.is_last)
    def _finish() -> None:
        d_k[...] = (d_k_sum[...] * options.scale).astype(d_k.dtype)
        d_v[...] = d_v_sum[...].astype(d_v.dtype)


def forward(
    interpret: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    *,
    tiles: tuple[int, int],
) -> Results:
    """Runs the forward kernel on whole tiles. `interpret` is None or the interpreter's settings."""
    statistic = tiled.logsumexp_template(q)[:, :, None]
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    walk = _Walk(False, q.shape, k.shape, tiles, interpret)
    query_tile, size = tiles[0], q.shape[3]
    out, logsumexp = walk.run(
        functools.partial(_out, options),
        masking,
        operands=[("q", q), ("k", k), ("k", v)],
        results=[("q", q), ("s", statistic)],
        scratch=[(query_tile, size), (query_tile, 1), (query_tile, 1)],
    )
    return Results(out.swapaxes(1, 2), logsumexp[:, :, 0])


def backward(
    interpret: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    results: Results,
    cotangents: Results,
    *,
    tiles: tuple[int, int],
) -> Gradients:
    """Runs the two backward kernels on whole tiles: one for d_q, and one for d_k and d_v."""
    q, k, v, d_out = (x.swapaxes(1, 2) for x in (q, k, v, cotangents.out))
    logsumexp = results.logsumexp[:, :, None]
    mean = tiled.softmax_mean(results, cotangents)[:, :, None]
    operands = [("q", q), ("k", k), ("k", v), ("q", d_out), ("s", logsumexp), ("s", mean)]
    by_queries, by_keys = (
        _Walk(by_keys, q.shape, k.shape, tiles, interpret) for by_keys in (False, True)
    )
    (query_tile, key_tile), size = tiles, q.shape[3]
    (d_q,) = by_queries.run(
        functools.partial(_d_queries, options),
        masking,
        operands,
        results=[("q", q)],
        scratch=[(query_tile, size), (query_tile, 1), (query_tile, 1)],
    )
    d_k, d_v = by_keys.run(
        functools.partial(_d_keys, options),
        masking,
        operands,
        results=[("k", k), ("k", v)],
        scratch=[(key_tile, size), (key_tile, size)],
    )
    return Gradients(d_q.swapaxes(1, 2), d_k.swapaxes(1, 2), d_v.swapaxes(1, 2))
