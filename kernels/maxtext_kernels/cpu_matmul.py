"""The C++ matmul in kernels/cpu. The trainer uses it; it is not part of the public API."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from maxtext_kernels import _native  # type: ignore[attr-defined]
from maxtext_kernels.cpu import INSTRUCTION_SETS

jax.ffi.register_ffi_target("maxtext_matmul", _native.matmul, platform="cpu")


class Layer(NamedTuple):
    """The matrix stack[:, number], which the matmul reads where it lies."""

    stack: jax.Array  # [rows, layers, columns]
    number: ArrayLike


def contract(
    a: jax.Array,
    a_axis: int,
    b: jax.Array | Layer,
    b_axis: int,
    dtype: DTypeLike,
    add_to: jax.Array | None = None,
) -> jax.Array:
    """Multiplies two matrices, contracting `a_axis` with `b_axis`. It has no gradient.

    b is read as if it were cast to a's dtype, and sums are float32. The result is [a's other axis,
    b's other axis], in `dtype`. If `add_to` is given, the result is added to it, in place where XLA
    can reuse its buffer.
    """
    stack, number = b if isinstance(b, Layer) else (b[:, None], 0)
    shape = a.shape[1 - a_axis], stack.shape[0 if b_axis else 2]
    call = jax.ffi.ffi_call(
        "maxtext_matmul",
        jax.ShapeDtypeStruct(shape, dtype),
        input_output_aliases={} if add_to is None else {3: 0},
        vmap_method="sequential",
    )
    operands = a, stack, jnp.int32(number), *([] if add_to is None else [add_to])
    transposes = {"transpose_a": a_axis == 0, "transpose_b": b_axis == 1}
    return call(*operands, **transposes, instruction_set=INSTRUCTION_SETS[0])


def dense(
    x: jax.Array, kernel: jax.Array, add_to: jax.Array | None = None, source: Layer | None = None
) -> jax.Array:
    """Returns x [M, K] @ kernel [K, N], plus `add_to`, in x's dtype. It is differentiable.

    The kernel's gradient comes in the kernel's dtype, and is never rounded to x's. If the kernel is
    a copy of `source`, that is read instead, and so XLA never makes the copy.
    """
    return _dense(x, kernel, add_to, source or Layer(jax.lax.stop_gradient(kernel)[:, None], 0))


@jax.custom_vjp
def _dense(x: jax.Array, kernel: jax.Array, add_to: jax.Array | None, source: Layer) -> jax.Array:
    return contract(x, 1, source, 0, x.dtype, add_to)


def _forward(x: jax.Array, kernel: jax.Array, add_to: jax.Array | None, source: Layer) -> Any:
    # What is saved must be a pytree of arrays, so an empty one says that there was a sum.
    was_added = None if add_to is None else ()
    return contract(x, 1, source, 0, x.dtype, add_to), (x, source, was_added)


def _backward(saved: Any, d_y: jax.Array) -> tuple[jax.Array | None, ...]:
    x, source, was_added = saved
    d_x = contract(d_y, 1, source, 1, x.dtype)
    d_kernel = contract(x, 0, d_y, 0, source.stack.dtype)
    return d_x, d_kernel, None if was_added is None else d_y, None


_dense.defvjp(_forward, _backward)
