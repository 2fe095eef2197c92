"""Permutes one device's tokens into rows that are sorted by expert or by device, and back.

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
      of_tokens: the placement for arrays with an entry for each token.
      of_choices: the placement for arrays with an entry for each choice, flattened to [T * k, 1].
      experts: int32 [R], that of each row.
      sizes: int32 [N], the rows of each expert.
    """

    of_tokens: Placement
    of_choices: Placement
    experts: jax.Array
    sizes: jax.Array


def by_expert(choices: jax.Array, experts: int, rows: int) -> Sorted:
    """Sorts the choices [T, k] by expert, into `rows` rows. The value `experts` means no choice.

    There must be at most `rows` real choices. It is a counting sort, because XLA's sort takes
    dozens of kernels on a GPU, and each is compiled anew.
    """
    so_far = (choices[..., None] == jnp.arange(experts)).any(1).cumsum(0, dtype=jnp.int32)
    sizes, ends = so_far[-1], so_far[-1].cumsum()
    places = ends - sizes + so_far - 1
    places = jnp.take_along_axis(places, choices, 1, mode="fill", fill_value=rows)
    of_choices = placed_at(places.reshape(-1, 1), rows)
    of_tokens = Placement(places, of_choices.tokens // choices.shape[1])
    return Sorted(of_tokens, of_choices, (jnp.arange(rows)[:, None] >= ends).sum(1), sizes)


def placed_at(places: jax.Array, rows: int) -> Placement:
    """Returns the placement in which tokens have these distinct rows, [T, k], out of so many."""
    index = jnp.arange(places.size, dtype=jnp.int32)
    distinct = jnp.where(places.ravel() < rows, places.ravel(), rows + index)
    spare = jnp.full(rows, len(places), jnp.int32)
    tokens = spare.at[distinct].set(index // places.shape[1], mode="drop", unique_indices=True)
    return Placement(places, tokens)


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
