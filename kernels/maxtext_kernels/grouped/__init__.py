"""The grouped matmul of a mixture of experts. The trainer uses it; it is not in the public API.

Rows are sorted into consecutive groups, and each group has its own matrix. Time follows the rows
that are in a group. That rules out `jax.lax.ragged_dot` on CPUs and GPUs, where it multiplies every
row with every matrix. A call must be on one device, or under `shard_map`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxtext_kernels.grouped import cpu, selection
from maxtext_kernels.grouped.operands import Backend, Layer
from maxtext_kernels.target import current_target

__all__ = ["Layer", "matmul", "stored_matmul"]


def matmul(
    rows: jax.Array,
    matrices: jax.Array,
    sizes: jax.Array,
    source: Layer | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Returns each row times its group's matrix, [R, N] in the rows' dtype. It is differentiable.

    Args:
      rows: [R, K]. Those after the last group are not used, and their results are zero.
      matrices: [groups, K, N], read as if cast to the rows' dtype. Their gradient is in their own.
      sizes: int32 [groups], which sum to at most R.
      source: if the matrices are a copy of it, it is read instead, and XLA never makes the copy.
      backend: "cpu", "triton", "tpu" or "xla"; or "auto", for the device's own.
    """
    source = source or Layer(jax.lax.stop_gradient(matrices)[:, None], 0)
    return _matmul(_backend(backend, rows), rows, matrices, sizes, source)


def stored_matmul(
    rows: jax.Array, layer: Layer, sizes: jax.Array, backend: str = "auto"
) -> jax.Array:
    """Returns the same product for decoding, with no gradient. The matrices may also be int8.

    Only those of groups with rows are read. On a CPU the result is float32.
    """
    if (chosen := _backend(backend, rows)) is cpu.BACKEND:
        return cpu.products(rows, layer, sizes)
    return chosen.product(rows, layer, sizes, False)


def _backend(name: str, rows: jax.Array) -> Backend:
    is_auto = name == "auto"
    return selection.load(selection.choose(current_target(), rows.dtype.name) if is_auto else name)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(
    backend: Backend, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, source: Layer
) -> jax.Array:
    return backend.product(rows, source, sizes, False)


def _forward(
    backend: Backend, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, source: Layer
) -> Any:
    source = Layer(source.stack, jnp.int32(source.number))
    return backend.product(rows, source, sizes, False), (rows, sizes, source)


def _backward(backend: Backend, saved: Any, d_y: jax.Array) -> tuple[jax.Array | None, ...]:
    rows, sizes, source = saved
    d_matrices = backend.outer(rows, d_y, sizes, source.stack.dtype)
    return backend.product(d_y, source, sizes, True), d_matrices, None, None


_matmul.defvjp(_forward, _backward)
