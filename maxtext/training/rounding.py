"""Stochastic rounding, which lets bfloat16 weights take updates below their precision.

bfloat16 has 8 significant bits. Rounding to the nearest value drops any change below about 0.3%,
which is most of a fine-tune, and all the decay of a slow moment. Rounding up or down at random,
with a higher chance for the nearer value, keeps each change on average. It needs no state.
"""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.models import hash_rng
from maxtext.models.params import path_of


def is_needed(params: Any) -> bool:
    """Returns whether any of the parameters is stored in bfloat16."""
    return any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(params))


def widened(tree: Any) -> Any:
    """Returns the tree with its bfloat16 leaves in float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def rounded_like(tree: Any, like: Any, key: jax.Array) -> Any:
    """Returns the tree with the dtypes of `like`. Casts to bfloat16 are rounded stochastically.

    The random bits depend only on the uint32 key, the leaf's path and the element's index, so they
    are the same on any mesh.
    """

    def rounded(keys: jax.tree_util.KeyPath, x: jax.Array, stored: jax.Array) -> jax.Array:
        if stored.dtype != jnp.bfloat16:
            return x.astype(stored.dtype)
        own = hash_rng.fold_in(key, zlib.crc32(path_of(keys).encode()))
        return _to_bfloat16(x.astype(jnp.float32), hash_rng.bits(own, _indices(x.shape)))

    return jax.tree.map_with_path(rounded, tree, like)


def _to_bfloat16(x: jax.Array, random_bits: jax.Array) -> jax.Array:
    """A bfloat16 is the upper half of a float32. Noise in the lower half may carry into it."""
    noisy = jax.lax.bitcast_convert_type(x, jnp.uint32) + (random_bits >> 16)
    upper = jax.lax.bitcast_convert_type((noisy >> 16).astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(x), x.astype(jnp.bfloat16), upper)  # A carry could turn NaN into 0.


def _indices(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's row-major index, modulo 2^32.

    It is not a reshaped `arange`, which each device would have to make whole.
    """
    indices = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        indices += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return indices
