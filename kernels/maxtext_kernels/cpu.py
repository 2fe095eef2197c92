"""The C++ kernel in kernels/cpu, as a differentiable JAX function."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from maxtext_kernels import _native  # type: ignore[attr-defined]
from maxtext_kernels.tiled import RESIDUALS, Arrays, like_statistics, vary_together

INSTRUCTION_SETS: list[str] = _native.instruction_sets()  # Fastest first.
MAX_HEAD_SIZE: int = _native.MAX_HEAD_SIZE

jax.ffi.register_ffi_target("maxtext_attention_forward", _native.forward, platform="cpu")
jax.ffi.register_ffi_target("maxtext_attention_backward", _native.backward, platform="cpu")


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    offset: jax.Array,
    scale: float,
    instruction_set: str = INSTRUCTION_SETS[0],
) -> jax.Array:
    return _attention(scale, instruction_set, *vary_together(q, k, v, mask, offset))


def _call(
    name: str,
    scale: float,
    instruction_set: str,
    results: Sequence[jax.Array],
    *operands: jax.Array,
) -> Arrays:
    """`results` only lend their types, which under shard_map say how they vary."""
    types = [jax.ShapeDtypeStruct.like(x) for x in results]
    call = jax.ffi.ffi_call(f"maxtext_attention_{name}", types, vmap_method="broadcast_all")
    return tuple(call(*operands, scale=np.float32(scale), instruction_set=instruction_set))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(scale: float, instruction_set: str, *operands: jax.Array) -> jax.Array:
    return _forward(scale, instruction_set, *operands)[0]


def _forward(scale: float, instruction_set: str, *operands: jax.Array) -> tuple[jax.Array, Arrays]:
    q = operands[0]
    results = _call("forward", scale, instruction_set, [q, like_statistics(q)], *operands)
    out, logsumexp = (checkpoint_name(x, RESIDUALS) for x in results)
    return out, (*operands, out, logsumexp)


def _backward(
    scale: float, instruction_set: str, residuals: Arrays, d_out: jax.Array
) -> tuple[jax.Array | None, ...]:
    q, k, v = residuals[:3]
    # XLA lends no scratch memory on a CPU, so the float32 sum of d_q is one more result.
    like_scratch = q[:0] if q.dtype == jnp.float32 else q.astype(jnp.float32)
    results = _call("backward", scale, instruction_set, [q, k, v, like_scratch], *residuals, d_out)
    return *results[:3], None, None


_attention.defvjp(_forward, _backward)
