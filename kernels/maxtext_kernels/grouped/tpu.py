"""The grouped matmul as `ragged_dot`, for which only the TPU's compiler has kernels."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap  # JAX batches only some forms of ragged_dot.
from jax.typing import DTypeLike

from maxtext_kernels.grouped import xla
from maxtext_kernels.grouped.operands import Backend, Layer

_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def _within_groups(x: jax.Array, sizes: jax.Array) -> jax.Array:
    """Returns x with zeros after the last group, where `ragged_dot` promises nothing."""
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), x, 0)


def _product(rows: jax.Array, layer: Layer, sizes: jax.Array, transposed: bool) -> jax.Array:
    stack = layer.stack
    if stack.dtype != rows.dtype:  # When decoding. Only the chosen matrices are then converted.
        return xla.BACKEND.product(rows, layer, sizes, transposed)
    # The other layers' matrices count as groups with no rows, so none is copied out of the stack.
    of_all = jnp.where(jnp.arange(stack.shape[1]) == layer.number, sizes[:, None], 0).ravel()
    matrices = (stack.mT if transposed else stack).reshape(len(of_all), rows.shape[1], -1)
    return _within_groups(sequential_vmap(jax.lax.ragged_dot)(rows, matrices, of_all), sizes)


def _outer(left: jax.Array, right: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> jax.Array:
    outer = functools.partial(
        jax.lax.ragged_dot_general,
        ragged_dot_dimension_numbers=_OVER_ROWS,
        preferred_element_type=dtype,
    )
    return sequential_vmap(outer)(_within_groups(left, sizes), _within_groups(right, sizes), sizes)


BACKEND = Backend(_product, _outer)
