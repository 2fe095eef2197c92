"""What the backends of the grouped matmul share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike


class Layer(NamedTuple):
    """One layer's matrices, stack[:, number], which a backend reads without copying them out."""

    stack: jax.Array  # [groups, layers, K, N]
    number: ArrayLike


class Backend(NamedTuple):
    """The two products of a grouped matmul. Rows after the last group never reach a result.

    Attributes:
      product: of rows [R, K], a `Layer`, the groups' sizes, and whether to transpose the matrices.
        It returns each row times its group's matrix, in the rows' dtype; zeros after the groups.
      outer: of rows [R, K], rows [R, N], the sizes and a dtype. It returns [groups, K, N]: the sum
        of the outer products of each group's rows.
    """

    product: Callable[[jax.Array, Layer, jax.Array, bool], jax.Array]
    outer: Callable[[jax.Array, jax.Array, jax.Array, DTypeLike], jax.Array]


class Tiles(NamedTuple):
    """Runs of rows, each within one group. Every field is int32 [tiles]."""

    group: jax.Array
    first: jax.Array
    end: jax.Array  # Of the group's rows. A spare tile starts at or after it.


def tiles(sizes: jax.Array, rows: int, height: int) -> Tiles:
    """Returns tiles of up to `height` rows that cover the groups, and then some spare ones."""
    most = min(rows, (rows + len(sizes) * (height - 1)) // height)
    counts, index = -(-sizes // height), jnp.arange(most, dtype=jnp.int32)
    tile_ends, row_ends = jnp.cumsum(counts), jnp.cumsum(sizes)
    group = (index[:, None] >= tile_ends[:-1]).sum(1, dtype=jnp.int32)
    first = (row_ends - sizes)[group] + (index - (tile_ends - counts)[group]) * height
    return Tiles(group, first, row_ends[group])
