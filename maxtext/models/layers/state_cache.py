"""A delta net's cache. It has the same size for each row, however long that is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from maxtext.models.layers.paging import CacheSize, Chunk, Forks, Step
from maxtext.parallel import axes
from maxtext_kernels.delta import Tokens, decode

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
            sharding = NamedSharding(jax.sharding.get_abstract_mesh(), axes.spec(shape, names))
            return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)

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
        find_windows = _windows_of_chunk if isinstance(place, Chunk) else _windows_of_step
        results, pools = [], []
        for pool, x, weights in zip(self.inputs, inputs, filters, strict=True):
            windows, kept = find_windows(jax.lax.optimization_barrier(pool[layer]), x, place)
            is_in_row = jnp.arange(len(weights))[::-1, None] <= place.positions
            results.append(
                (jnp.where(is_in_row[..., None, None], windows, 0) * weights[:, None]).sum(0)
            )
            pools.append(axes.constrain(pool.at[layer].set(kept), *_INPUT_AXES))
        return results, self._replace(inputs=tuple(pools))

    def advance(
        self, layer: jax.Array, tokens: Tokens, place: Chunk | Step
    ) -> tuple[jax.Array, "StateCache"]:
        """Returns the outputs of new tokens, [tokens, H, Dv], and the cache with their states."""
        if isinstance(place, Chunk):
            run, rows = decode.prefill, place.rows
        else:
            run, rows = decode.step, jnp.where(place.active, jnp.arange(len(place.active)), -1)
        outputs, states = run(self.states, layer, tokens, rows, place.positions)
        return outputs, self._replace(states=axes.constrain(states, *_STATE_AXES))


def _windows_of_step(kept: jax.Array, x: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
    """Returns what each tap lies on, [taps, tokens, ...], and what every row must keep after it."""
    old = kept[: len(x)]
    windows = jnp.concatenate([old, x[:, None]], 1)
    new = jnp.where(step.active[:, None, None, None], windows[:, 1:], old)
    return windows.swapaxes(0, 1), kept.at[: len(x)].set(new)


def _windows_of_chunk(kept: jax.Array, x: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the same for a chunk. A window may reach into another row, which positions tell."""
    rows, earlier = kept.shape[:2]
    joined = jnp.concatenate([kept[chunk.rows[0]], x])
    windows = jnp.stack([joined[tap : tap + len(x)] for tap in range(earlier + 1)])
    ends = jnp.where(chunk.rows == jnp.arange(rows)[:, None], jnp.arange(len(x)) + 1, 0).max(1)
    new = joined[ends[:, None] + jnp.arange(earlier)]
    return windows, jnp.where((ends > 0)[:, None, None, None], new, kept)
