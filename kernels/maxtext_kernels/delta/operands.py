"""What the gated delta rule is given.

Shapes: B rows, T tokens, K key heads of size Dk, and H value heads of size Dv. Value head h takes
key head h // (H / K).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Tokens(NamedTuple):
    """What each token does to the state of a head, and what it asks of it. All are float32.

    Attributes:
      queries: [B, T, K, Dk].
      keys: [B, T, K, Dk].
      values: [B, T, H, Dv].
      log_decays: [B, T, H], at most 0. The parent's state is first multiplied by their exponential.
      rates: [B, T, H], from 0 to 1: how far the state's value for the key moves to the token's.
    """

    queries: Any
    keys: Any
    values: Any
    log_decays: Any
    rates: Any

    def with_key_heads(self, heads: int) -> "Tokens":
        """Returns the tokens with their queries and keys repeated, to make so many key heads."""
        copies = heads // self.keys.shape[-2]
        queries, keys = (jnp.repeat(x, copies, axis=-2) for x in (self.queries, self.keys))
        return self._replace(queries=queries, keys=keys)


class Forest(NamedTuple):
    """The shape of the trees in each row. Both arrays are int32 [B, T].

    Attributes:
      ends: the mask: the index just past each token's last descendant.
      parents: the index of each token's parent, and -1 at a root.
    """

    ends: Any
    parents: Any

    @classmethod
    def of_mask(cls, mask: jax.Array) -> "Forest":
        """Returns the forest of a causal, packed or tree mask that has no window."""
        return cls(mask, jax.vmap(_parents)(mask))


def _parents(ends: jax.Array) -> jax.Array:
    """Returns the index of each token's parent in one row, and -1 for a root.

    A first child comes right after its parent. Any other child has the same parent as the previous
    token of its depth.
    """
    index = jnp.arange(len(ends), dtype=jnp.int32)
    depths = index - jnp.cumsum(jnp.bincount(ends, length=len(ends) + 1))[:-1]
    by_depth = jnp.argsort(depths, stable=True)
    is_first_child = (jnp.roll(ends, 1) > index)[by_depth]
    first_sibling = by_depth[jax.lax.cummax(jnp.where(is_first_child, index, 0))]
    # Roots come first in that order, and so take token 0, which the -1 of a root precedes.
    return jnp.zeros_like(index).at[by_depth].set(first_sibling - 1, unique_indices=True)
