"""The software pipeline of the Hopper kernels: two warpgroups compute, and a third loads by TMA.

A thread block owns TILE tokens (queries or keys) of one head, half for each computing warpgroup,
and keeps them in shared memory. It streams in the tiles of the other operand (keys or queries) that
the mask does not hide: first the full ones, then the partial ones. Those are two loops, so that the
first has no masking and no branch.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxtext_kernels import schedule

Ref = Any
OWN, WORKERS = 64, 2  # One wgmma makes 64 rows.
TILE = OWN * WORKERS
# For each thread. They add up to what the three warpgroups were launched with.
_WORKER_REGISTERS, _FEEDER_REGISTERS = 240, 24
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One kernel's operands, and how they move through shared memory.

    Arrays are [B, length, heads, D], or [B, heads, length] for one number a token.
    """

    owned: Sequence[jax.Array]  # A block keeps its own tile of each.
    streamed: Sequence[jax.Array]  # Loaded tile by tile, `stages` ahead.
    others: Mapping[str, jax.Array]  # Left in global memory.
    results: Sequence[jax.Array]  # Templates: only their shapes and dtypes are read.
    kinds: jax.Array  # [B, owned tiles, streamed tiles]
    stages: int
    last_first: bool  # So that the longest blocks start first.
    interpret: Any

    @property
    def streamed_tile(self) -> int:
        """The number of tokens in a streamed tile."""
        return self.streamed[0].shape[1] // self.kinds.shape[2]

    @property
    def heads(self) -> tuple[int, int]:
        """The numbers of owned and of streamed heads."""
        return self.owned[0].shape[2], self.streamed[0].shape[2]

    @property
    def members(self) -> int:
        """How many heads stream past each owned one."""
        return max(1, self.heads[1] // self.heads[0])


class ThreadBlock:
    """One warpgroup's view of a thread block: its tokens, buffers and barriers."""

    def __init__(self, plan: Plan, arrays: Sequence[Ref], shared: dict[str, Any]) -> None:
        self._plan, self._shared, left = plan, shared, iter(arrays)
        self._order, self._counts = next(left), next(left)
        self._owned = [next(left) for _ in plan.owned]
        self._streamed = [next(left) for _ in plan.streamed]
        self.others = {name: next(left) for name in plan.others}
        self.results = [next(left) for _ in plan.results]
        self.row, self.head, tile, self.worker = map(
            jax.lax.axis_index, ("row", "head", "tile", "warpgroup")
        )
        self._tile = plan.kinds.shape[1] - 1 - tile if plan.last_first else tile
        self.first = self._tile * TILE + self.worker * OWN
        self.tokens = pl.ds(self.first, OWN)

    def own(self) -> list[Ref]:
        """Copies this warpgroup's owned tiles into shared memory, and returns them: [OWN, D]."""
        arrived = self._shared["arrived"].at[self.worker]
        tiles = [buffer.at[self.worker] for buffer in self._shared["owned"]]
        for array, tile in zip(self._owned, tiles, strict=True):
            plgpu.copy_gmem_to_smem(array.at[self.row, self.tokens, self.head], tile, arrived)
        plgpu.barrier_wait(arrived)
        return tiles

    def owned(self, step: Any) -> list[Ref]:
        """Returns the tiles of `own`, at an address that the compiler takes to vary with the step.

        It would otherwise keep every wgmma descriptor of them in registers, and spill others.
        """
        return [buffer.at[self.worker + (step >> 30)] for buffer in self._shared["owned"]]

    def loop(self, step: Callable[[Any, bool, Any], Any], sums: Any) -> Any:
        """Calls `step(number, is_partial, sums)` for each streamed tile."""
        sums = jax.lax.fori_loop(0, self._steps(0), lambda n, x: step(n, False, x), sums)
        return jax.lax.fori_loop(
            self._steps(0), self._steps(1), lambda n, x: step(n, True, x), sums
        )

    def _steps(self, loop: int) -> Any:
        """Returns the number of steps up to the end of loop 0 (full tiles) or 1 (partial ones).

        It is read anew each time: no register is free to keep it.
        """
        return self._counts[self.row, self._tile, loop] * self._plan.members

    def first_streamed(self, step: Any) -> Any:
        """Returns the index of the first token in this step's streamed tile."""
        entry = jax.lax.div(step, self._plan.members)
        return self._order[self.row, self._tile, entry] * self._plan.streamed_tile

    def take(self, index: int, step: Any) -> Ref:
        """Waits for this step's tile of `plan.streamed[index]`, and returns it."""
        slot = jax.lax.rem(step, self._plan.stages)
        plgpu.barrier_wait(self._shared["filled"][index].at[slot])
        self._show_use(index, slot)
        return self._shared["streamed"][index].at[slot]

    def release(self, index: int, step: Any) -> None:
        """Lets the feeder overwrite this step's tile of `plan.streamed[index]`."""
        slot = jax.lax.rem(step, self._plan.stages)
        self._show_use(index, slot)
        plgpu.barrier_arrive(self._shared["free"][index].at[slot])

    def _show_use(self, index: int, slot: Any) -> None:
        """The race detector does not see what wgmma reads, so it is shown a plain read."""
        if self._plan.interpret:
            self._shared["streamed"][index][slot]
            plgpu.commit_smem()

    def await_turn(self) -> None:
        """Waits until the other computing warpgroup calls `pass_turn`."""
        plgpu.barrier_wait(self._shared["turn"].at[self.worker])

    def pass_turn(self) -> None:
        """Lets the other computing warpgroup go on from `await_turn`."""
        plgpu.barrier_arrive(self._shared["turn"].at[1 - self.worker])

    def store(self, values: Sequence[jax.Array], through: Sequence[Ref]) -> None:
        """Writes the first results, through owned tiles that are no longer needed."""
        if values[0].shape != through[0].shape:  # A narrow output. TMA copies no part of a tile.
            (value,), array = values, self.results[0]
            array[self.row, self.tokens, self.head] = value.astype(array.dtype)
            return
        for value, tile in zip(values, through, strict=False):
            tile[...] = value.astype(tile.dtype)
        plgpu.commit_smem()
        for _, tile, array in zip(values, through, self.results, strict=False):
            plgpu.copy_smem_to_gmem(tile, array.at[self.row, self.tokens, self.head])
        plgpu.wait_smem_to_gmem(0)

    def feed(self) -> None:
        """Runs the feeding warpgroup: copies each streamed tile in once its slot is free."""
        plan, shared, steps = self._plan, self._shared, self._steps(1)
        first_head = jax.lax.div(self.head * plan.heads[1], plan.heads[0])

        # One more round, of waiting alone, so that no barrier is left with an unseen phase.
        @pl.loop(0, steps + plan.stages)
        def _(step: Any) -> None:
            slot, is_real = jax.lax.rem(step, plan.stages), step < steps
            first = self.first_streamed(jnp.where(is_real, step, 0))
            tokens = pl.ds(first, plan.streamed_tile)
            head = first_head + jax.lax.rem(step, plan.members)

            def refill(array: Ref, buffer: Ref, filled: Ref, free: Ref) -> None:
                at = (tokens, head) if len(array.shape) == 4 else (head, tokens)
                source = array.at[self.row, *at]
                pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                pl.when(is_real)(
                    lambda: plgpu.copy_gmem_to_smem(source, buffer.at[slot], filled.at[slot])
                )

            for refs in zip(
                self._streamed, shared["streamed"], shared["filled"], shared["free"], strict=True
            ):
                refill(*refs)


def run(name: str, plan: Plan, compute: Callable[[ThreadBlock], None]) -> tuple[jax.Array, ...]:
    """Launches a kernel whose computing warpgroups run `compute`, and returns its results."""

    def body(*arrays: Ref, **shared: Any) -> None:
        def work() -> None:
            plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
            compute(ThreadBlock(plan, arrays, shared))

        def feed() -> None:
            plgpu.set_max_registers(_FEEDER_REGISTERS, action="decrease")
            ThreadBlock(plan, arrays, shared).feed()

        jax.lax.cond(jax.lax.axis_index("warpgroup") < WORKERS, work, feed)

    def buffer(array: jax.Array, count: int, tokens: int) -> Any:
        if array.ndim == 3:
            return plgpu.SMEM((count, tokens), array.dtype)
        # A wgmma that sums over a streamed tile's tokens needs at least a swizzle's width of them.
        width = min(64, plan.streamed_tile)
        swizzle = plgpu.SwizzleTransform(width * array.dtype.itemsize)  # type: ignore[abstract]
        transforms = plgpu.TilingTransform((8, width)), swizzle  # type: ignore[abstract]
        return plgpu.SMEM((count, tokens, array.shape[3]), array.dtype, transforms=transforms)

    def barriers(arrivals: int) -> list[plgpu.Barrier]:
        return [
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=plan.stages) for _ in plan.streamed
        ]

    kinds = plan.kinds
    order, counts = schedule.full_then_partial(kinds)
    kernel = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in plan.results],
        scratch_types={
            "owned": [buffer(x, WORKERS, OWN) for x in plan.owned],
            "streamed": [buffer(x, plan.stages, plan.streamed_tile) for x in plan.streamed],
            "arrived": plgpu.Barrier(num_arrivals=len(plan.owned), num_barriers=WORKERS),
            "filled": barriers(1),
            "free": barriers(WORKERS),
            "turn": plgpu.Barrier(num_barriers=WORKERS),
        },
        grid=(len(kinds), plan.heads[0], kinds.shape[1]),
        grid_names=("row", "head", "tile"),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plan.interpret,
        kernel_name=name,
    )
    return tuple(kernel(order, counts, *plan.owned, *plan.streamed, *plan.others.values()))
