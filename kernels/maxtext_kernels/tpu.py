"""The TPU backend, in Pallas.

The grid runs over a list of the tiles that need work. The list is prefetched into scalar memory
and its length is the grid's, so an empty tile costs no compute, no copy and no grid step. Inside,
heads come before tokens, and the mask and the statistics lie along lanes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxtext_kernels import interpreter, limits, schedule, scores, tiled, tpu_tiles
from maxtext_kernels.operands import Gradients, Masking, Options, PassTiles, Results, Tile
from maxtext_kernels.target import current_target
from maxtext_kernels.tiled import Arrays

Ref = Any
# Adds some of a tile's keys to the sums. It is given them, and a function that masks their scores.
Work = Callable[[slice, Callable[[jax.Array], jax.Array]], None]
_FIRST, _LAST, _PARTIAL, _FLAGS = 1, 2, 4, 8  # An entry of the list is index * _FLAGS + flags.
_TOKEN_AXIS = {"q": 2, "k": 2, "s": 3, "m": 3, "f": 3}  # By an array's role: see `_Walk.run`.
_MASK_ROLES = {"ends": "m", "depths": "m", "floors": "f"}


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp from the TPU kernels, which a CPU interprets."""
    problem = limits.Problem(len(q), q.shape[1], k.shape[1], q.shape[3], q.dtype.name, False)
    tiles = tpu_tiles.choose(options.tpu_tiles, problem, current_target())
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)  # As on a v5p.
    passes = interpreter.on_this_target(forward, backward, params, tiles=tiles)
    # Where the kernels' tiles differ, each pads the rest of the way to its own.
    shared = math.gcd(*(tile.queries for tile in tiles)), math.gcd(*(tile.keys for tile in tiles))
    return tiled.padded_attention(passes, shared, q, k, v, masking, options)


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

    kernel: str  # A field of `PassTiles`.
    tiles: PassTiles
    q: jax.Array  # [B, H, T, D]
    k: jax.Array
    interpret: Any

    @property
    def by_keys(self) -> bool:
        return self.kernel == "d_keys"

    @property
    def tile(self) -> Tile:
        return getattr(self.tiles, self.kernel)

    @property
    def counts(self) -> tuple[int, int]:
        """The number of tiles along the queries and along the keys."""
        return -(-self.q.shape[2] // self.tile.queries), -(-self.k.shape[2] // self.tile.keys)

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    def entries(self, masking: Masking) -> tuple[jax.Array, jax.Array]:
        """Returns the list of tiles to visit, each with its flags, and its length."""
        queries = self.counts[0] * self.tile.queries
        kinds = schedule.tile_kinds(masking, queries, self.tile.queries, self.tile.keys)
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
        outer_count, inner_count = self.counts[::-1] if self.by_keys else self.counts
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

    def spec(self, role: str, x: jax.Array) -> pl.BlockSpec:
        """Returns the block of an array with this role (see `run`)."""

        def index(head: Any, step: Any, member: Any, entries: Ref, _: Ref) -> tuple[Any, ...]:
            at = self.visit(head, step, member, entries)
            return {
                "q": (at.row, at.head, at.query_tile, 0),
                "k": (at.row, jax.lax.div(at.head, self.group), at.key_tile, 0),
                "s": (at.row, at.head, 0, at.query_tile),
                "m": (at.row, 0, 0, at.key_tile),
                "f": (at.row, 0, 0, at.query_tile),
            }[role]

        side = self._side(role)
        block = (side, x.shape[3]) if _TOKEN_AXIS[role] == 2 else (1, side)
        return pl.BlockSpec((None, None, *block), index)

    def _side(self, role: str) -> int:
        return self.tile.keys if role in ("k", "m") else self.tile.queries

    def _padded(self, role: str, x: jax.Array) -> jax.Array:
        """Returns an array in whole tiles. Zeros add nothing to the results of real tokens."""
        return tiled.pad(x, self._side(role), _TOKEN_AXIS[role])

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
        each query, is [B, H, 1, T]. The mask's arrays are "m", [B, 1, 1, S], or "f", [B, 1, 1, T].
        `scratch` has the shapes of float32 buffers in VMEM.
        The kernel is given the visit, a function that runs its `Work`, and then the blocks.
        """
        masking = tiled.pad_keys(masking, self.tile.keys)
        mask = schedule.mask_arrays(masking, self.counts[0] * self.tile.queries)
        operands = [*((_MASK_ROLES[name], x[:, None, None]) for name, x in mask.items()), *operands]

        def body(entries: Ref, offsets: Ref, *blocks: Ref) -> None:
            at = self.visit(pl.program_id(0), pl.program_id(1), pl.program_id(2), entries)
            parts = functools.partial(
                self._parts, at, offsets, dict(zip(mask, blocks, strict=False))
            )
            kernel(at, parts, *blocks[len(mask) :])

        entries, count = self.entries(masking)
        limit = tpu_tiles.vmem_limit(self.kernel, self.tile, self.q.shape[3], self.q.dtype.name)
        heads = self.k.shape[1] if self.by_keys else self.q.shape[1]
        call = pl.pallas_call(
            body,
            [jax.ShapeDtypeStruct.like(self._padded(role, x)) for role, x in results],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(heads, count, self.q.shape[1] // heads),
                in_specs=[self.spec(role, x) for role, x in operands],
                out_specs=[self.spec(role, x) for role, x in results],
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
            ),
            compiler_params=pltpu.CompilerParams(
                ("parallel", "arbitrary", "arbitrary"), vmem_limit_bytes=limit
            ),
            interpret=self.interpret or False,
            name=f"attention{getattr(kernel, 'func', kernel).__name__}",
        )
        arrays = (self._padded(role, x) for role, x in operands)
        padded = call(entries, masking.offset, *arrays)
        return tuple(
            jax.lax.slice(x, (0,) * x.ndim, like.shape)
            for x, (_, like) in zip(padded, results, strict=True)
        )

    def _parts(self, at: _Visit, offsets: Ref, mask: Mapping[str, Ref], work: Work) -> None:
        """Calls `work` for each matmul's worth of the tile's keys. A full tile is not masked."""

        def each_part(is_partial: bool) -> None:
            for start in range(0, self.tile.keys, self.tile.keys_in_a_matmul):
                keys = slice(start, min(start + self.tile.keys_in_a_matmul, self.tile.keys))
                masked = functools.partial(self._masked, at, offsets, mask, keys)
                work(keys, masked if is_partial else lambda dots: dots)

        pl.when(at.is_partial)(lambda: each_part(True))
        pl.when(jnp.logical_not(at.is_partial))(lambda: each_part(False))

    def _masked(
        self, at: _Visit, offsets: Ref, mask: Mapping[str, Ref], keys: slice, dots: jax.Array
    ) -> jax.Array:
        """Scores are [key, query] when walking by keys, so that no operand needs transposing."""
        query_axis = int(self.by_keys)
        iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32, dots.shape)
        position = offsets[at.row] + at.query_tile * self.tile.queries + iota(query_axis)
        key = at.key_tile * self.tile.keys + keys.start + iota(1 - query_axis)

        def of_queries(ref: Ref) -> jax.Array:
            return ref[...] if self.by_keys else _transposed(ref[...])

        def of_keys(ref: Ref) -> jax.Array:
            return _transposed(ref[:, keys]) if self.by_keys else ref[:, keys]

        seen = schedule.visible(position, key, of_keys(mask["ends"]))
        seen = schedule.within_window(seen, mask, of_queries, of_keys)
        return jnp.where(seen, dots, -jnp.inf)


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


def _dots(rows: jax.Array, columns: jax.Array, options: Options) -> jax.Array:
    return scores.capped(_matmul(rows, columns, 1), options)


def _out(
    options: Options,
    at: _Visit,
    for_each_part: Callable[[Work], None],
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

    def add_keys(keys: slice, masked: Callable[..., Any]) -> None:
        scaled = masked(_dots(q[...], k[keys], options)) * scores.unit(options)
        greatest = jnp.maximum(maximum[...], scaled.max(1, keepdims=True))
        weights, factor = jnp.exp(scaled - greatest), jnp.exp(maximum[...] - greatest)
        total[...] = total[...] * factor + weights.sum(1, keepdims=True)
        weighted[...] = weighted[...] * factor + _matmul(weights, v[keys], 0)
        maximum[...] = greatest

    for_each_part(add_keys)

    @pl.when(at.is_last)
    def _finish() -> None:
        unseen = total[...] == 0
        out[...] = (weighted[...] / jnp.where(unseen, 1, total[...])).astype(out.dtype)
        logsumexp[...] = _transposed(jnp.where(unseen, 0, maximum[...] + jnp.log(total[...])))


def _d_queries(
    options: Options,
    at: _Visit,
    for_each_part: Callable[[Work], None],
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

    def add_keys(keys: slice, masked: Callable[..., Any]) -> None:
        dots = masked(_dots(q[...], k[keys], options))
        weights = jnp.exp(dots * scores.unit(options) - logsumexp_column[...])
        d_scores = weights * (_matmul(d_out[...], v[keys], 1) - mean_column[...])
        d_q_sum[...] += _matmul(scores.through_cap(d_scores, dots, options), k[keys], 0)

    for_each_part(add_keys)

    @pl.when(at.is_last)
    def _finish() -> None:
        d_q[...] = (d_q_sum[...] * options.scale).astype(d_q.dtype)


def _d_keys(
    options: Options,
    at: _Visit,
    for_each_part: Callable[[Work], None],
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

    def add_keys(keys: slice, masked: Callable[..., Any]) -> None:
        dots = masked(_dots(k[keys], q[...], options))
        weights = jnp.exp(dots * scores.unit(options) - logsumexp[...])
        d_scores = weights * (_matmul(v[keys], d_out[...], 1) - mean[...])
        d_v_sum[keys] += _matmul(weights, d_out[...], 0)
        d_k_sum[keys] += _matmul(scores.through_cap(d_scores, dots, options), q[...], 0)

    for_each_part(add_keys)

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
    tiles: PassTiles,
) -> Results:
    """Runs the forward kernel. `interpret` is None or the interpreter's settings."""
    like = tiled.forward_templates(q, v)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    walk = _Walk("forward", tiles, q, k, interpret)
    query_tile, size = walk.tile.queries, v.shape[3]
    out, logsumexp = walk.run(
        functools.partial(_out, options),
        masking,
        operands=[("q", q), ("k", k), ("k", v)],
        results=[("q", like.out.swapaxes(1, 2)), ("s", like.logsumexp[:, :, None])],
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
    tiles: PassTiles,
) -> Gradients:
    """Runs the two backward kernels: one for d_q, and one for d_k and d_v."""
    q, k, v, d_out = (x.swapaxes(1, 2) for x in (q, k, v, cotangents.out))
    logsumexp = results.logsumexp[:, :, None]
    mean = tiled.softmax_mean(results, cotangents)[:, :, None]
    operands = [("q", q), ("k", k), ("k", v), ("q", d_out), ("s", logsumexp), ("s", mean)]
    by_queries, by_keys = (
        _Walk(kernel, tiles, q, k, interpret) for kernel in ("d_queries", "d_keys")
    )
    query_tile, key_tile, size = by_queries.tile.queries, by_keys.tile.keys, q.shape[3]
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
        scratch=[(key_tile, size), (key_tile, v.shape[3])],
    )
    return Gradients(d_q.swapaxes(1, 2), d_k.swapaxes(1, 2), d_v.swapaxes(1, 2))
