"""The grouped matmul in C++."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxtext_kernels import _native  # type: ignore[attr-defined]
from maxtext_kernels.cpu import INSTRUCTION_SETS
from maxtext_kernels.grouped.operands import Backend, Layer

jax.ffi.register_ffi_target("maxtext_grouped_matmul", _native.grouped_matmul, platform="cpu")
jax.ffi.register_ffi_target("maxtext_grouped_products", _native.grouped_products, platform="cpu")


def _call(
    name: str, result: jax.ShapeDtypeStruct, *operands: jax.Array, **flags: bool
) -> jax.Array:
    call = jax.ffi.ffi_call(name, result, vmap_method="sequential")
    return call(*operands, **flags, instruction_set=INSTRUCTION_SETS[0])


def _product(rows: jax.Array, layer: Layer, sizes: jax.Array, transposed: bool) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(rows), layer.stack.shape[3 - transposed]), rows.dtype)
    operands = rows, layer.stack, jnp.int32(layer.number), sizes
    flags = {"transpose_a": False, "transpose_b": transposed}
    return _call("maxtext_grouped_matmul", result, *operands, **flags)


def _outer(left: jax.Array, right: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(sizes), left.shape[1], right.shape[1]), dtype)
    flags = {"transpose_a": True, "transpose_b": False}
    return _call("maxtext_grouped_matmul", result, left, right, jnp.int32(0), sizes, **flags)


def products(rows: jax.Array, layer: Layer, sizes: jax.Array) -> jax.Array:
    """Returns the float32 product for a few rows in each group, as `cpu_decode.products` does."""
    result = jax.ShapeDtypeStruct((len(rows), layer.stack.shape[3]), jnp.float32)
    operands = rows.astype(jnp.float32), layer.stack, jnp.int32(layer.number), sizes
    return _call("maxtext_grouped_products", result, *operands)


BACKEND = Backend(_product, _outer)
