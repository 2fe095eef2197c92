"""Moves one device's tokens into rows that are sorted by where they go, and back.

Both directions are gathers, and each is the other's gradient. JAX's own gradient of a gather is a
scatter-add, which is slow, and on a GPU adds in no fixed order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxtext_kernels import cpu_rowwise
from maxtext_kernels.target import current_target

_SHORT_ROW = 16  # XLA gathers shorter rows faster than our C++ does.


class Placement(NamedTuple):
    """Which of R rows hold a copy of which of T tokens. An index past the end stands for none.

    Attributes:
      rows: int32 [T, k], those of each token.
      tokens: int32 [R], that of each row.
    """

    rows: jax.Array
    tokens: jax.Array


class Sorted(NamedTuple):
    """A row for each choice of an expert, in the order of the experts. Spare rows come last.

    Attributes:
      of_tokens: places what a token has once.
      of_choices: places what it has for each choice, flattened to [T * k, 1].
      experts: int32 [R], that of each row.
      sizes: int32 [N], the rows of each expert.
    """

    of_tokens: Placement
    of_choices: Placement
    experts: jax.Array
    sizes: jax.Array


def by_expert(choices: jax.Array, experts: int, rows: int) -> Sorted:
    """Sorts choices [T, k], in which `experts` stands for none. At most `rows` may be others."""
    flat, count = choices.ravel(), choices.size
    index = jnp.arange(count, dtype=jnp.int32)
    if (experts + 1) * count < 2**31:  # One array of distinct keys sorts faster than two.
        owners, order = jnp.divmod(jax.lax.sort(flat * count + index, is_stable=False), count)
    else:
        owners, order = jax.lax.sort_key_val(flat, index)
    places = jnp.zeros_like(index).at[order].set(index, unique_indices=True)
    places = jnp.where(flat < experts, places, rows)
    order = jnp.where(owners < experts, order, count)[:rows]
    return Sorted(
        Placement(places.reshape(choices.shape), order // choices.shape[1]),
        Placement(places[:, None], order),
        owners[:rows],
        (flat == jnp.arange(experts)[:, None]).sum(1, dtype=jnp.int32),
    )


@jax.custom_vjp
def spread(x: jax.Array, placement: Placement) -> jax.Array:
    """Returns the rows, [R, E], of tokens [T, E]. A spare row is zero."""
    return _sum_of_rows(x, placement.tokens[:, None])


@jax.custom_vjp
def collect(rows: jax.Array, placement: Placement) -> jax.Array:
    """Returns the sum of each token's rows, [T, E], taken in float32."""
    return _sum_of_rows(rows, placement.rows)


spread.defvjp(lambda x, at: (spread(x, at), at), lambda at, d_rows: (collect(d_rows, at), None))
collect.defvjp(lambda rows, at: (collect(rows, at), at), lambda at, d_x: (spread(d_x, at), None))


def _sum_of_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    if current_target().platform == "cpu" and x.shape[1] >= _SHORT_ROW:
        return cpu_rowwise.sum_of_rows(x, indices)
    return x.at[indices].get(mode="fill", fill_value=0).sum(1, dtype=jnp.float32).astype(x.dtype)
