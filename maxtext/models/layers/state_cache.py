"""A delta net's cache for decoding: a state of fixed size for each row, however long the row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtext.models.layers.paging import CacheSize, Chunk, Forks, Step, abstract_pool
from maxtext.parallel import axes, matmul
from maxtext_kernels.delta import Tokens, cpu, decode

_STATE_AXES = None, None, "heads", None, None
_INPUT_AXES = None, None, None, "heads", None


class StateCache(NamedTuple):
    """The states of several equal layers. A row need not be cleared before it is used again.

    Attributes:
      states: float32 [layers, rows, H, Dk, Dv].
      inputs: for each array that is convolved, its last tokens: [layers, rows, taps - 1, heads, D].
    """

    states: Any
    inputs: tuple[Any, ...]

    @classmethod
    def shapes(
        cls, size: CacheSize, state: Sequence[int], inputs: Sequence[Sequence[int]], dtype: str
    ) -> "StateCache":
        """Returns the abstract cache for one row's shapes. It is split by heads alone."""

        def pool(shape: Sequence[int], dtype: str, names: axes.Axes) -> jax.ShapeDtypeStruct:
            shape = size.layers, size.rows, *shape
            return abstract_pool(shape, dtype, axes.spec(shape, names))

        pools = (pool(shape, dtype, _INPUT_AXES) for shape in inputs)
        return cls(pool(state, "float32", _STATE_AXES), tuple(pools))

    def fork(self, forks: Forks) -> "StateCache":
        """Returns the cache with the forks' rows copied. States are large, so it skips padding."""
        sources, targets = forks.source_rows, forks.target_rows
        is_needed = (sources != targets) & (jnp.diff(targets, prepend=-1) != 0)
        needed = jnp.flatnonzero(is_needed, size=len(targets))

        def copy(number: jax.Array, cache: StateCache) -> StateCache:
            source, target = sources[needed[number]], targets[needed[number]]
            rows = jax.lax.optimization_barrier(jax.tree.map(lambda x: x[:, source], cache))
            return jax.tree.map(lambda pool, row: pool.at[:, target].set(row), cache, rows)

        return jax.lax.fori_loop(0, is_needed.sum(), copy, self)

    def convolve(
        self,
        layer: jax.Array,
        inputs: Sequence[jax.Array],
        filters: Sequence[jax.Array],
        place: Chunk | Step,
    ) -> tuple[list[jax.Array], "StateCache"]:
        """Returns each input, [tokens, heads, D], convolved along its rows; and the new cache."""
        find_earlier = _earlier_in_chunk if isinstance(place, Chunk) else _earlier_in_step
        results, pools, positions = [], [], place.positions[:, None, None]
        for pool, x, weights in zip(self.inputs, inputs, filters, strict=True):
            earlier, kept = find_earlier(jax.lax.optimization_barrier(pool[layer]), x, place)
            total = weights[-1] * x
            for back, own in enumerate(reversed(earlier), 1):
                total += weights[-1 - back] * jnp.where(positions >= back, own, 0)
            results.append(total)
            pools.append(axes.constrain(pool.at[layer].set(kept), *_INPUT_AXES))
        return results, self._replace(inputs=tuple(pools))

    def advance(
        self, layer: jax.Array, tokens: Tokens, place: Chunk | Step, backend: str
    ) -> tuple[jax.Array, "StateCache"]:
        """Returns the outputs of new tokens, [tokens, H, Dv], and the cache with their states."""
        if isinstance(place, Chunk):
            run, rows = decode.prefill, place.rows
        else:
            run, rows = decode.step, jnp.where(place.active, jnp.arange(len(place.active)), -1)
        if backend == "cpu" and matmul.on_single_cpu():
            run = cpu.advance
        outputs, states = run(self.states, layer, tokens, rows, place.positions)
        return outputs, self._replace(states=axes.constrain(states, *_STATE_AXES))


def _earlier_in_step(kept: jax.Array, x: jax.Array, step: Any) -> tuple[list[jax.Array], jax.Array]:
    """Returns the inputs before each token, the oldest first; and what each row keeps after it."""
    old = kept[: len(x)]
    new = jnp.concatenate([old, x[:, None]], 1)[:, 1:]
    new = jnp.where(step.active[:, None, None, None], new, old)
    return [old[:, i] for i in range(old.shape[1])], kept.at[: len(x)].set(new)


def _earlier_in_chunk(
    kept: jax.Array, x: jax.Array, chunk: Any
) -> tuple[list[jax.Array], jax.Array]:
    """Returns what `_earlier_in_step` does, for a chunk.

    Inputs from before a row's position 0 belong to another row, and the caller must mask them.
    """
    rows, count = kept.shape[:2]
    joined = jnp.concatenate([kept[chunk.rows[0]], x])
    ends = jnp.where(chunk.rows == jnp.arange(rows)[:, None], jnp.arange(len(x)) + 1, 0).max(1)
    last = joined[ends[:, None] + jnp.arange(count)]
    new = jnp.where((ends > 0)[:, None, None, None], last, kept)
    return [joined[i : i + len(x)] for i in range(count)], new
