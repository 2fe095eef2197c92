"""The C++ matmul in kernels/cpu. The trainer uses it; it is not part of the public API."""

import jax
from jax.typing import DTypeLike

from maxtext_kernels import _native  # type: ignore[attr-defined]
from maxtext_kernels.cpu import INSTRUCTION_SETS

jax.ffi.register_ffi_target("maxtext_matmul", _native.matmul, platform="cpu")


def contract(
    a: jax.Array,
    a_axis: int,
    b: jax.Array,
    b_axis: int,
    dtype: DTypeLike,
    add_to: jax.Array | None = None,
    instruction_set: str = INSTRUCTION_SETS[0],
) -> jax.Array:
    """Multiplies two matrices, contracting `a_axis` with `b_axis`. It has no gradient.

    Both are float32 or both bfloat16, and sums are float32. The result is [a's other axis, b's
    other axis], in `dtype`. If `add_to` is given, the result is added to it, in place where XLA can
    reuse its buffer.
    """
    result = jax.ShapeDtypeStruct((a.shape[1 - a_axis], b.shape[1 - b_axis]), dtype)
    operands, aliases = ((a, b), {}) if add_to is None else ((a, b, add_to), {2: 0})
    call = jax.ffi.ffi_call(
        "maxtext_matmul", result, input_output_aliases=aliases, vmap_method="sequential"
    )
    return call(
        *operands, transpose_a=a_axis == 0, transpose_b=b_axis == 1, instruction_set=instruction_set
    )


@jax.custom_vjp
def dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns x [M, K] @ kernel [K, N], in x's dtype. It is differentiable.

    The kernel's gradient comes in the kernel's dtype, and is never rounded to x's.
    """
    return contract(x, 1, kernel.astype(x.dtype), 0, x.dtype)


def _backward(saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    d_x = contract(d_y, 1, kernel.astype(x.dtype), 1, x.dtype)
    d_kernel = contract(x, 0, d_y, 0, kernel.dtype)
    return d_x, d_kernel


dense.defvjp(lambda x, kernel: (dense(x, kernel), (x, kernel)), _backward)
