"""The grouped matmul in plain JAX, for any device.

Groups are cut into tiles as high as a group is on average. Each tile takes a copy of its group's
matrix, and one batched matmul serves them all. So the work is at most twice that of the rows.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxtext_kernels.grouped.operands import Backend, Layer, tiles


def _tiled(rows: int, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each tile's group, and its rows, [tiles, height]. `rows` stands for none."""
    height = -(-rows // len(sizes))
    group, first, end = tiles(sizes, rows, height)
    indices = first[:, None] + jnp.arange(height)
    return group, jnp.where(indices < end[:, None], indices, rows)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def _product(rows: jax.Array, layer: Layer, sizes: jax.Array, transposed: bool) -> jax.Array:
    group, indices = _tiled(len(rows), sizes)
    matrices = layer.stack[group, layer.number].astype(rows.dtype)
    y = _take(rows, indices) @ (matrices.mT if transposed else matrices)
    nowhere = jnp.full(len(rows), indices.size)
    places = nowhere.at[indices.ravel()].set(jnp.arange(indices.size), mode="drop")
    return _take(y.reshape(indices.size, -1), places)


def _outer(left: jax.Array, right: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> jax.Array:
    group, indices = _tiled(len(left), sizes)
    left, right = _take(left, indices), _take(right, indices)
    of_tiles = jnp.matmul(left.mT, right, preferred_element_type=jnp.float32)
    return jax.ops.segment_sum(of_tiles, group, len(sizes), indices_are_sorted=True).astype(dtype)


BACKEND = Backend(_product, _outer)
