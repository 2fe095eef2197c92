"""Finds the tiles that need work, and masks them. It runs on the device, so masks may be traced."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from maxtext_kernels.operands import Masking

FULL, PARTIAL, EMPTY = range(3)


def tile_kinds(masking: Masking, queries: int, query_tile: int, key_tile: int) -> jax.Array:
    """Classifies each tile as FULL, PARTIAL or EMPTY: int32 [B, query tiles, key tiles].

    The least and the greatest end in each key tile decide, so no T x S array is made. With a
    window, so do its least and greatest depth. A tile of several branches may then be called
    PARTIAL though it is empty or full.
    """
    batch, keys = masking.ends.shape
    ends = masking.ends.reshape(batch, 1, -1, key_tile)
    first_key = jnp.arange(0, keys, key_tile)
    first = masking.offset[:, None, None] + jnp.arange(0, queries, query_tile)[:, None]
    last = first + query_tile - 1
    empty = (first_key > last) | (ends.max(-1) <= first)
    full = (first_key + key_tile - 1 <= first) & (ends.min(-1) > last)
    if masking.depths is not None:
        depths = masking.depths.reshape(ends.shape)
        floor = floors(masking, queries).reshape(batch, -1, 1, query_tile)
        empty |= depths.max(-1) < floor.min(-1)
        full &= depths.min(-1) >= floor.max(-1)
    return jnp.where(empty, EMPTY, jnp.where(full, FULL, PARTIAL)).astype(jnp.int32)


def floors(masking: Masking, queries: int) -> jax.Array:
    """Returns the least depth of the keys that each query sees: int32 [B, queries].

    `masking` must have depths. The queries may include padding that lies past the last key.
    """
    depths = jnp.pad(masking.depths, ((0, 0), (0, queries)))
    own = jax.vmap(lambda row, first: jax.lax.dynamic_slice_in_dim(row, first, queries))
    return own(depths, masking.offset) - (masking.window - 1)


def mask_arrays(masking: Masking, queries: int) -> dict[str, jax.Array]:
    """Returns what a kernel reads to mask a tile, by name.

    "ends" is [B, S]. With a window, so is "depths", and "floors" is [B, queries].
    """
    if masking.depths is None:
        return {"ends": masking.ends}
    return {"ends": masking.ends, "depths": masking.depths, "floors": floors(masking, queries)}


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


def within_window(
    seen: jax.Array,
    arrays: Mapping[str, Any],
    of_queries: Callable[[Any], jax.Array],
    of_keys: Callable[[Any], jax.Array],
) -> jax.Array:
    """Returns which of a tile's `visible` pairs are left by the window, if there is one.

    Args:
      seen: from `visible`.
      arrays: `mask_arrays`, or a kernel's references to them.
      of_queries: loads the tile's part of an array with a number for each query, so that it
        broadcasts to the tile.
      of_keys: the same for the keys.
    """
    if "depths" not in arrays:
        return seen
    return seen & (of_keys(arrays["depths"]) >= of_queries(arrays["floors"]))
