"""Finds the tiles that need work. It runs on the device, so the mask may be traced."""

import jax
import jax.numpy as jnp

from maxtext_kernels.operands import Masking

FULL, PARTIAL, EMPTY = range(3)


def tile_kinds(masking: Masking, queries: int, query_tile: int, key_tile: int) -> jax.Array:
    """Classifies each tile as FULL, PARTIAL or EMPTY: int32 [B, query tiles, key tiles].

    The least and the greatest end in each key tile decide, so no T x S array is made.
    """
    batch, keys = masking.ends.shape
    ends = masking.ends.reshape(batch, 1, -1, key_tile)
    first_key = jnp.arange(0, keys, key_tile)
    first = masking.offset[:, None, None] + jnp.arange(0, queries, query_tile)[:, None]
    last = first + query_tile - 1
    empty = (first_key > last) | (ends.max(-1) <= first)
    full = (first_key + key_tile - 1 <= first) & (ends.min(-1) > last)
    return jnp.where(empty, EMPTY, jnp.where(full, FULL, PARTIAL)).astype(jnp.int32)


def visits(needed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the flat indices of the needed tiles, in order and padded with 0, and their count."""
    (indices,) = jnp.nonzero(needed.ravel(), size=needed.size)
    return indices.astype(jnp.int32), needed.sum(dtype=jnp.int32)


def full_then_partial(kinds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lists the tiles along the last axis of `kinds`: the full ones, then the partial ones.

    Returns their indices, shaped like `kinds`, and [..., 2] counts: of the full tiles, and of all
    that are not empty.
    """
    order = jnp.argsort(kinds, axis=-1, stable=True).astype(jnp.int32)
    return order, jnp.stack([kinds == FULL, kinds != EMPTY], -2).sum(-1, jnp.int32)


def visible(position: jax.Array, key: jax.Array, end: jax.Array) -> jax.Array:
    """Returns whether the query at `position` sees `key`, whose mask value is `end`. Broadcasts."""
    return (key <= position) & (position < end)
