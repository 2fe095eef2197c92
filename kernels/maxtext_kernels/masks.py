"""Builders of the mask: one int32 a token, where query i sees key j when j <= i < mask[j].

Tokens lie in depth-first order, so mask[j] is one past the last descendant of j.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

MAX_WINDOW = 2**31 - 1  # No int32 depths are further apart.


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


def window(mask: ArrayLike, size: int, depths: ArrayLike | None = None) -> jax.Array:
    """Narrows a causal or packed mask: a token sees itself and at most `size - 1` before it.

    The arrays are int32 [..., S]. Without `depths`, distance is counted along the row, which is
    not a window on a branching tree. With them, each key ends after the last query that is fewer
    than `size` deeper. On a tree, earlier branches may go deeper than that, so the op must be given
    the depths too; the narrowed mask lets it skip more tiles.
    """
    if size < 1:
        raise ValueError(f"a window holds at least 1 token, not {size}")
    length = np.shape(mask)[-1]
    if depths is None:
        return jnp.minimum(mask, jnp.arange(length, dtype=jnp.int32) + min(size, length))
    return _ends_in_reach(jnp.asarray(mask), jnp.asarray(depths), min(size, MAX_WINDOW))


@jax.jit
def _ends_in_reach(ends: jax.Array, depths: jax.Array, size: ArrayLike) -> jax.Array:
    """Moves each end back over the tokens that are `size` or more deeper than its key.

    It tries steps of each power of two, the longest first. A step over the key itself always fails.
    """
    steps = 2 ** jnp.arange(ends.shape[-1].bit_length(), dtype=jnp.int32)

    def double(least: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(least, jnp.roll(least, step, axis=-1)), least

    def step_back(ends: jax.Array, level: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        step, least = level
        is_too_deep = jnp.take_along_axis(least, ends - 1, -1, mode="clip") - depths >= size
        return jnp.where(is_too_deep, ends - step, ends), None

    # For each step, the least depth among so many tokens up to each one.
    _, least = jax.lax.scan(double, depths, steps)
    return jax.lax.scan(step_back, ends, (steps, least), reverse=True)[0]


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


def depths(mask: ArrayLike) -> np.ndarray:
    """Returns each token's depth in its tree, int32 [..., S], with 0 at a root.

    `mask` is a causal, packed or tree mask, with no window. It is read on the host.
    """

    def of_row(ends: np.ndarray) -> np.ndarray:
        # The tokens before one are its ancestors, except those whose subtrees have ended.
        ended = np.cumsum(np.bincount(ends, minlength=len(ends) + 1))[:-1]
        return np.arange(len(ends)) - ended

    return np.apply_along_axis(of_row, -1, np.asarray(mask)).astype(np.int32)
