"""Matrix products: our C++ on a lone CPU device, and XLA's wherever they must be partitioned."""

import math

import jax
import jax.numpy as jnp

from maxtext_kernels import cpu_matmul


def on_single_cpu() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size == 1 and mesh.abstract_device.device_kind == "cpu"


def dimensions(x: jax.Array, contracted: int) -> jax.lax.DotDimensionNumbers:
    return (tuple(range(x.ndim - contracted, x.ndim)), tuple(range(contracted))), ((), ())


def dense(x: jax.Array, kernel: jax.Array, contracted: int) -> jax.Array:
    """Contracts the last axes of x with the first of the kernel, in x's dtype."""
    if not on_single_cpu():
        return jax.lax.dot_general(x, kernel.astype(x.dtype), dimensions(x, contracted))
    size = math.prod(kernel.shape[:contracted])
    y = cpu_matmul.dense(x.reshape(-1, size), kernel.reshape(size, -1))
    return y.reshape(*x.shape[:-contracted], *kernel.shape[contracted:])


def contract(
    a: jax.Array, a_axis: int, b: jax.Array, b_axis: int, add_to: jax.Array | None = None
) -> jax.Array:
    """Of two matrices, in float32. Not for differentiating."""
    if on_single_cpu():
        return cpu_matmul.contract(a, a_axis, b, b_axis, jnp.float32, add_to)
    axes = ((a_axis,), (b_axis,)), ((), ())
    product = jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)
    return product if add_to is None else add_to + product
