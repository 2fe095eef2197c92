"""A grouped matmul whose operands, and incoming gradient, are rounded to 8 bits.

As in the dense layer, an operand has a scale for each index of the axes that are not contracted.
The grouped matmuls take no 8-bit operands, so the rounded values are multiplied in the wider dtype:
this gives the numerics of quantised training, and none of its speed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxtext_kernels import grouped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(
    dtypes: tuple[Any, Any], rows: jax.Array, matrices: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Returns `grouped.matmul`. `dtypes` are those of the operands and of the gradient."""
    return _forward(dtypes, rows, matrices, sizes)[0]


def _forward(dtypes: Any, rows: jax.Array, matrices: jax.Array, sizes: jax.Array) -> Any:
    operands = _rounded(rows, 1, dtypes[0]), _rounded(matrices, 1, dtypes[0]), sizes
    return grouped.matmul(*operands), operands


def _backward(dtypes: Any, operands: Any, d_y: jax.Array) -> Any:
    _, backward = jax.vjp(grouped.matmul, *operands)
    return backward(_rounded(d_y, 1, dtypes[1]))[0], backward(_rounded(d_y, 0, dtypes[1]))[1], None


matmul.defvjp(_forward, _backward)


def _rounded(x: jax.Array, contracted: int, dtype: Any) -> jax.Array:
    """Returns the values that x would have in the dtype, if scaled to fill its range."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    limit = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    largest = jnp.abs(x).max(contracted, keepdims=True).astype(jnp.float32)
    scales = jnp.where(largest > 0, largest / limit, 1)
    scaled = jnp.clip(x / scales, -limit, limit)
    if is_integer:
        return (jnp.round(scaled) * scales).astype(x.dtype)
    narrow = jax.lax.optimization_barrier(scaled.astype(dtype))  # XLA may drop a pair of casts.
    return (narrow.astype(jnp.float32) * scales).astype(x.dtype)
