"""From the mask to the tiles that need work. It is computed on the device, from traced values."""

import jax
import jax.numpy as jnp

FULL, PARTIAL, EMPTY = range(3)


def tile_kinds(
    mask: jax.Array, offset: jax.Array, queries: int, query_tile: int, key_tile: int
) -> jax.Array:
    """[B, query tiles, key tiles]. The least and greatest mask value of each key tile decide."""
    ends = mask.reshape(len(mask), 1, -1, key_tile)
    first_key = jnp.arange(0, mask.shape[1], key_tile)
    first = offset[:, None, None] + jnp.arange(0, queries, query_tile)[:, None]
    last = first + query_tile - 1
    empty = (first_key > last) | (ends.max(-1) <= first)
    full = (first_key + key_tile - 1 <= first) & (ends.min(-1) > last)
    return jnp.where(empty, EMPTY, jnp.where(full, FULL, PARTIAL)).astype(jnp.int32)


def visits(needed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The flat indices of the needed tiles, in order and padded with 0, and how many they are."""
    (indices,) = jnp.nonzero(needed.ravel(), size=needed.size)
    return indices.astype(jnp.int32), needed.sum(dtype=jnp.int32)


def visible(position: jax.Array, key: jax.Array, end: jax.Array) -> jax.Array:
    return (key <= position) & (position < end)
