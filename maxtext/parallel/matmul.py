"""Matmuls: our C++ on a single CPU device, and XLA's wherever they must be partitioned."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from maxtext_kernels import cpu_matmul


def on_single_cpu() -> bool:
    """Returns whether the current mesh is one CPU device, where our C++ matmul is used."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:  # As in a user's own loop.
        return jax.default_backend() == "cpu" and jax.device_count() == 1
    return mesh.size == 1 and mesh.abstract_device.device_kind == "cpu"


def dimensions(x: jax.Array, contracted: int) -> jax.lax.DotDimensionNumbers:
    """Returns the dimension numbers that contract the last axes of x with a kernel's first."""
    return (tuple(range(x.ndim - contracted, x.ndim)), tuple(range(contracted))), ((), ())


@struct.dataclass
class LayerOfStack:
    """Stands for one layer's kernel, [K, ...], so that the C++ can read it where it lies.

    Attributes:
      kernel: stack[:, number]. It gets the gradient, and is never computed.
      stack: [K, layers, ...]
      number: of the layer.
    """

    kernel: jax.Array
    stack: jax.Array
    number: jax.Array


def dense(
    x: jax.Array, kernel: jax.Array | LayerOfStack, contracted: int, add_to: jax.Array | None = None
) -> jax.Array:
    """Contracts the last axes of x with the first of the kernel, in x's dtype; plus `add_to`."""
    source = None
    if isinstance(kernel, LayerOfStack):
        stack = kernel.stack.reshape(*kernel.stack.shape[:2], -1)
        source = cpu_matmul.Layer(stack, kernel.number)
        kernel = kernel.kernel
    if not on_single_cpu():
        y = jax.lax.dot_general(x, kernel.astype(x.dtype), dimensions(x, contracted))
        return y if add_to is None else add_to + y
    matrix = kernel.reshape(math.prod(kernel.shape[:contracted]), -1)
    add_to = None if add_to is None else add_to.reshape(-1, matrix.shape[1])
    y = cpu_matmul.dense(x.reshape(-1, len(matrix)), matrix, add_to, source)
    return y.reshape(*x.shape[:-contracted], *kernel.shape[contracted:])


def contract(
    a: jax.Array, a_axis: int, b: jax.Array, b_axis: int, add_to: jax.Array | None = None
) -> jax.Array:
    """Returns the float32 matmul of two matrices over these axes, plus `add_to`. No gradient."""
    if on_single_cpu():
        return cpu_matmul.contract(a, a_axis, b, b_axis, jnp.float32, add_to)
    axes = ((a_axis,), (b_axis,)), ((), ())
    product = jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)
    return product if add_to is None else add_to + product
