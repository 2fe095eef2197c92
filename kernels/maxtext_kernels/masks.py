"""Builders of the mask: one int32 a token, where query i sees key j when j <= i < mask[j].

Tokens lie in depth-first order, so mask[j] is one past the last descendant of j.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def causal(batch: int, length: int) -> np.ndarray:
    """Returns the int32 [batch, length] mask in which a token sees itself and all before it."""
    return np.full((batch, length), length, np.int32)


def packed(segment_ids: ArrayLike) -> jax.Array:
    """Returns the mask of packed documents, int32 [..., S], from `segment_ids` of that shape.

    Each token sees itself and those before it in its own run of equal ids.
    """
    ids = jnp.asarray(segment_ids)
    length = ids.shape[-1]
    is_last = ids != jnp.roll(ids, -1, axis=-1)
    ends = jnp.where(is_last, jnp.arange(1, length + 1, dtype=jnp.int32), length)
    return jax.lax.cummin(ends, axis=ids.ndim - 1, reverse=True)


def window(mask: ArrayLike, size: int) -> jax.Array:
    """Narrows a causal or packed mask: a token sees itself and at most `size - 1` before it.

    The mask and the result are int32 [..., S]. Distance is counted along the row, so this is not
    a window by depth on a branching tree.
    """
    if size < 1:
        raise ValueError(f"a window holds at least 1 token, not {size}")
    length = np.shape(mask)[-1]
    return jnp.minimum(mask, jnp.arange(length, dtype=jnp.int32) + min(size, length))


def tree(parents: ArrayLike) -> np.ndarray:
    """Returns the int32 [..., S] mask in which each token sees itself and its ancestors.

    `parents` is [..., S] in depth-first order, with -1 at each root. It is read on the host, so
    it cannot be traced.
    """
    parents = np.asarray(parents)
    if parents.size and parents.dtype.kind != "i":
        raise TypeError(f"parents must be signed integers, not {parents.dtype}")
    mask = np.full(parents.shape, parents.shape[-1], np.int32)
    for row in np.ndindex(parents.shape[:-1]):
        ends, path = mask[row], [-1]
        for token, parent in enumerate(parents[row].tolist()):
            while path[-1] != parent:
                if len(path) == 1:
                    raise ValueError(
                        f"token {token} has parent {parent}, which is neither -1 nor on the path "
                        "to the token before it: tokens must be in depth-first order"
                    )
                ends[path.pop()] = token
            path.append(token)
    return mask
