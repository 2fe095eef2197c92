"""Reductions and lookups over a vocabulary that is split across devices, under shard_map."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.parallel import axes


@dataclasses.dataclass(frozen=True)
class ShardedVocabulary:
    """Takes arrays of [N tokens, this device's part], and acts as if on the whole vocabulary."""

    shards: tuple[str, ...]  # The mesh axes that it is split over.
    size: int  # Of this device's part.

    @property
    def total(self) -> int:
        """The size of the whole vocabulary."""
        return self.size * axes.size(*self.shards)

    def sum(self, x: jax.Array) -> jax.Array:
        """Returns each token's sum, [N, 1]."""
        return jax.lax.psum(x.sum(1, keepdims=True), self.shards)

    def max(self, x: jax.Array) -> jax.Array:
        """Returns each token's maximum, [N, 1]."""
        return jax.lax.pmax(x.max(1, keepdims=True), self.shards)

    def logsumexp(self, x: jax.Array) -> jax.Array:
        """Returns each token's log-sum-exp, [N, 1]."""
        greatest = self.max(x)
        return greatest + jnp.log(self.sum(jnp.exp(x - greatest)))

    def ids(self) -> jax.Array:
        """Returns the token ids of this device's part."""
        return self._first() + jnp.arange(self.size)

    def take(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """Returns each token's values at its ids, [N, k], whichever device holds them."""
        return jax.lax.psum(self._at(x, ids).get(mode="fill", fill_value=0), self.shards)

    def put(self, x: jax.Array, ids: jax.Array, values: jax.typing.ArrayLike) -> jax.Array:
        """Returns x with `values` at those of each token's ids, [N, k], that are in this part."""
        return self._at(x, ids).set(values, mode="drop")

    def top(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns each token's greatest values and their ids, both [N, count]."""
        values, places = jax.lax.top_k(x, min(count, self.size))
        if not self.shards:
            return values, places
        own = values, places + self._first()
        values, ids = jax.lax.all_gather(own, self.shards, axis=1, tiled=True)
        values, places = jax.lax.top_k(values, count)
        return values, jnp.take_along_axis(ids, places, 1)

    def _first(self) -> Any:
        return jax.lax.axis_index(self.shards) * self.size if self.shards else 0

    def _at(self, x: jax.Array, ids: jax.Array) -> Any:
        places = ids - self._first()  # A negative one would count from the end.
        return x.at[jnp.arange(len(x))[:, None], jnp.where(places < 0, self.size, places)]
