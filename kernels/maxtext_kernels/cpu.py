"""The CPU backend: the C++ kernel in kernels/cpu, as a differentiable JAX function."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_kernels import _native, tiled  # type: ignore[attr-defined]
from maxtext_kernels.operands import Gradients, Masking, Options, Results


def _instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU has, fastest first. MAXTEXT_MAX_ISA caps them."""
    known = _native.instruction_sets()
    most = os.environ.get("MAXTEXT_MAX_ISA", known[0])
    if most not in known:
        raise ValueError(f"MAXTEXT_MAX_ISA={most}, but this CPU runs only {', '.join(known)}")
    return known[known.index(most) :]


INSTRUCTION_SETS = _instruction_sets()
MULTIPLIES_BFLOAT16 = INSTRUCTION_SETS[0] == "avx512_bf16"  # The others widen it to float32.
MAX_HEAD_SIZE: int = _native.MAX_HEAD_SIZE

jax.ffi.register_ffi_target("maxtext_attention_forward", _native.forward, platform="cpu")
jax.ffi.register_ffi_target("maxtext_attention_backward", _native.backward, platform="cpu")


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    instruction_set: str = INSTRUCTION_SETS[0],
) -> Results:
    """Returns the output and the log-sum-exp from the C++ kernel, which needs no padding."""
    passes = tiled.Passes(
        functools.partial(_forward, instruction_set), functools.partial(_backward, instruction_set)
    )
    return tiled.attention(passes, q, k, v, masking, options)


def _forward(
    instruction_set: str,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
) -> Results:
    call = _handler("forward", instruction_set, tiled.forward_templates(q, v), masking, options)
    return Results(*call(q, k, v, *_arrays(masking)))


def _backward(
    instruction_set: str,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    results: Results,
    cotangents: Results,
) -> Gradients:
    """Runs the C++ backward pass, which computes `tiled.softmax_mean` itself for each tile."""
    saved = results.out, results.logsumexp, cotangents.out, cotangents.logsumexp
    # XLA gives a custom call no scratch memory on a CPU, so the float32 sum of d_q is a result.
    scratch = q[:0] if q.dtype == jnp.float32 else q.astype(jnp.float32)
    call = _handler("backward", instruction_set, (q, k, v, scratch), masking, options)
    d_q, d_k, d_v, _ = call(q, k, v, *_arrays(masking), *saved)
    return Gradients(d_q, d_k, d_v)


def _arrays(masking: Masking) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the mask's ends, offset and depths. Without a window, the depths are a dummy."""
    return masking.ends, masking.offset, masking.ends if masking.depths is None else masking.depths


def _handler(
    name: str,
    instruction_set: str,
    templates: Sequence[jax.Array],
    masking: Masking,
    options: Options,
) -> Callable[..., Sequence[jax.Array]]:
    """Returns a function that calls a handler of ffi_attention.cc, with arrays in the same order.

    Each result has the shape and dtype of its template. Under shard_map, it also varies over the
    same mesh axes.
    """
    types = [jax.ShapeDtypeStruct.like(x) for x in templates]
    call = jax.ffi.ffi_call(f"maxtext_attention_{name}", types, vmap_method="broadcast_all")
    return functools.partial(
        call,
        scale=np.float32(options.scale),
        soft_cap=np.float32(options.soft_cap),
        window=np.int32(masking.window),
        instruction_set=instruction_set,
    )


def call_native(
    target: str,
    arguments: Sequence[jax.Array],
    results: Sequence[Any],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Runs a C++ handler, in a loop under vmap. Each of `results` gives a shape and a dtype."""
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results]
    call = jax.ffi.ffi_call(target, types, input_output_aliases=aliases, vmap_method="sequential")
    return call(*arguments, **attributes)
