"""The grid and the inner loop that all of the Triton attention kernels share.

A thread block owns one tile (of queries or keys) of one head. It streams in the tiles of the other
operand (keys or queries) that the mask does not hide: first the full ones, then the partial ones.
Those are two loops, so that the first has no masking and no branch. Triton pipelines each loop's
loads through shared memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from maxtext_kernels import schedule
from maxtext_kernels.operands import Masking
from maxtext_kernels.triton import tuning

Ref = Any
Parts = list[jax.Array]  # A [tokens, D] matrix, split along D as `tuning.head_parts` says.


class Tile(NamedTuple):
    """Some consecutive tokens of one head."""

    head: Any
    first: Any
    length: int

    @property
    def tokens(self) -> Any:
        return pl.ds(self.first, self.length)

    @property
    def indices(self) -> jax.Array:
        return self.first + jnp.arange(self.length, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One kernel's operands and tiles.

    Arrays are [B, length, heads, D], or [B, heads, length] for one number a token.
    """

    operands: Mapping[str, jax.Array]  # "q" and "k" are among them.
    results: Mapping[str, jax.Array]  # Templates: only their types are read.
    masking: Masking
    owns_keys: bool  # Otherwise a block owns queries, and streams keys.
    tiling: tuning.Tiling
    interpret: bool

    @property
    def group(self) -> int:
        """The number of query heads of one key-value head."""
        return self.operands["q"].shape[2] // self.operands["k"].shape[2]

    @property
    def members(self) -> int:
        """How many heads stream past each owned one."""
        return self.group if self.owns_keys else 1


class ThreadBlock:
    """A thread block's view of the arrays. Its scores are [owned token, streamed token]."""

    def __init__(self, plan: Plan, refs: Mapping[str, Ref]) -> None:
        self._plan, self._refs, self.interpret = plan, refs, plan.interpret
        head, index, self._row = map(pl.program_id, range(3))
        # The longest blocks start first: those of the first keys, or of the last queries.
        self._index = index if plan.owns_keys else refs["order"].shape[1] - 1 - index
        self.owned = Tile(head, self._index * plan.tiling.owned, plan.tiling.owned)
        self._offset = refs["offset"][self._row]

    def load(self, name: str, tile: Tile) -> Parts:
        """Returns a tile of a [B, length, heads, D] operand."""
        ref = self._refs[name]
        return [ref[self._row, tile.tokens, tile.head, part] for part in _parts(ref)]

    def store(self, name: str, values: Parts) -> None:
        """Writes the owned tile of a [B, length, heads, D] result."""
        ref, tile = self._refs[name], self.owned
        for part, value in zip(_parts(ref), values, strict=True):
            ref[self._row, tile.tokens, tile.head, part] = value.astype(ref.dtype)

    def zeros(self, name: str) -> Parts:
        """Returns float32 sums for the owned tile of a [B, length, heads, D] result."""
        widths = tuning.head_parts(self._refs[name].shape[3])
        return [jnp.zeros((self.owned.length, width), jnp.float32) for width in widths]

    def statistic(self, name: str, tile: Tile) -> Ref:
        """Returns a reference to a tile of a [B, heads, length] operand or result."""
        return self._refs[name].at[self._row, tile.head, tile.tokens]

    def loop(self, add_tile: Callable[[Tile, bool, Any], Any], sums: Any) -> Any:
        """Calls `add_tile(streamed tile, is_partial, sums)` for each tile that is not empty."""

        # Each step looks up the next one's tile. If it looked up its own, Triton would spend half
        # of the pipeline's stages on that load, and no longer fetch tiles during the matmuls.
        def step(is_partial: bool, number: Any, carried: tuple[Any, Any]) -> tuple[Any, Any]:
            index, sums = carried
            length = self._plan.tiling.streamed
            tile = Tile(self._streamed_head(number), index * length, length)
            return self._streamed_index(number + 1), add_tile(tile, is_partial, sums)

        full, needed = (
            self._refs["counts"][self._row, self._index, i] * self._plan.members for i in (0, 1)
        )
        for is_partial, start, stop in (False, jnp.int32(0), full), (True, full, needed):
            carried = self._streamed_index(start), sums
            _, sums = jax.lax.fori_loop(start, stop, functools.partial(step, is_partial), carried)
        return sums

    def _streamed_index(self, step: Any) -> Any:
        """Returns which tile this step streams. A step past the last gets some valid index."""
        order, entry = self._refs["order"], jax.lax.div(step, jnp.int32(self._plan.members))
        return order[self._row, self._index, jnp.minimum(entry, order.shape[2] - 1)]

    def _streamed_head(self, step: Any) -> Any:
        group = jnp.int32(self._plan.group)
        if self._plan.owns_keys:
            return self.owned.head * group + jax.lax.rem(step, group)
        return jax.lax.div(self.owned.head, group)

    def masked(self, scores: jax.Array, streamed: Tile) -> jax.Array:
        """Sets the scores that are not seen to -inf."""
        owns_keys = self._plan.owns_keys
        queries, keys = (streamed, self.owned) if owns_keys else (self.owned, streamed)
        position = jnp.expand_dims(queries.indices + self._offset, int(not owns_keys))
        key = jnp.expand_dims(keys.indices, int(owns_keys))

        def of_queries(ref: Ref) -> jax.Array:
            return jnp.expand_dims(ref[self._row, queries.tokens], int(not owns_keys))

        def of_keys(ref: Ref) -> jax.Array:
            return jnp.expand_dims(ref[self._row, keys.tokens], int(owns_keys))

        seen = schedule.visible(position, key, of_keys(self._refs["ends"]))
        seen = schedule.within_window(seen, self._refs, of_queries, of_keys)
        return jnp.where(seen, scores, -jnp.inf)


def _parts(ref: Ref) -> list[Any]:
    widths = tuning.head_parts(ref.shape[3])
    return [pl.ds(sum(widths[:i]), width) for i, width in enumerate(widths)]


def run(name: str, plan: Plan, compute: Callable[[ThreadBlock], None]) -> Sequence[jax.Array]:
    """Launches a kernel whose blocks run `compute`, and returns its results in their order."""
    tiling, masking, q = plan.tiling, plan.masking, plan.operands["q"]
    if plan.owns_keys:
        kinds = schedule.tile_kinds(masking, q.shape[1], tiling.streamed, tiling.owned)
        kinds, heads = kinds.swapaxes(1, 2), plan.operands["k"].shape[2]
    else:
        kinds = schedule.tile_kinds(masking, q.shape[1], tiling.owned, tiling.streamed)
        heads = q.shape[2]
    order, counts = schedule.full_then_partial(kinds)
    operands = {"order": order, "counts": counts, "offset": masking.offset}
    operands |= schedule.mask_arrays(masking, q.shape[1])
    operands |= plan.operands
    names = [*operands, *plan.results]

    def body(*refs: Ref) -> None:
        compute(ThreadBlock(plan, dict(zip(names, refs, strict=True))))

    # Pallas takes 64-bit offsets for an array over 4 GiB, and folds a grid that CUDA would refuse.
    return pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct.like(x) for x in plan.results.values()],
        # Heads vary fastest, so the blocks that run together are equally long and share keys in L2.
        grid=(heads, kinds.shape[1], len(q)),
        compiler_params=pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=plan.interpret,
        name=name,
    )(*operands.values())
