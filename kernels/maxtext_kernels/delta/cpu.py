"""The C++ kernels of the gated delta rule and of its convolution, as differentiable functions.

Their backward passes need only the inputs, so a policy that keeps the result never runs them twice.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxtext_kernels import _native, cpu  # type: ignore[attr-defined]
from maxtext_kernels.delta.operands import Forest, Tokens

jax.ffi.register_ffi_target("maxtext_delta_rule", _native.delta_rule, platform="cpu")
jax.ffi.register_ffi_target("maxtext_convolve", _native.convolve, platform="cpu")
jax.ffi.register_ffi_target("maxtext_delta_advance", _native.delta_advance, platform="cpu")

_call = functools.partial(cpu.call_native, instruction_set=cpu.INSTRUCTION_SETS[0])


@jax.custom_vjp
def delta_rule(tokens: Tokens, forest: Forest) -> jax.Array:
    """Returns the outputs, [B, T, H, Dv]."""
    return _call("maxtext_delta_rule", (forest.parents, *tokens), [tokens.values])[0]


def _delta_rule_backward(saved: tuple[Tokens, Forest], d_outputs: jax.Array) -> tuple[Tokens, None]:
    tokens, forest = saved
    return Tokens(*_call("maxtext_delta_rule", (forest.parents, *tokens, d_outputs), tokens)), None


delta_rule.defvjp(lambda *operands: (delta_rule(*operands), operands), _delta_rule_backward)


@jax.custom_vjp
def convolve(x: jax.Array, filters: jax.Array, forest: Forest) -> jax.Array:
    """Returns the convolution along each token's path, [B, T, C]."""
    return _call("maxtext_convolve", (forest.parents, x, filters), [x])[0]


def _convolve_backward(saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, filters, forest = saved
    of_each_row = jax.ShapeDtypeStruct((len(x), *filters.shape), filters.dtype)
    d_x, d_filters = _call("maxtext_convolve", (forest.parents, x, filters, d_y), [x, of_each_row])
    return d_x, d_filters.sum(0), None


convolve.defvjp(lambda *operands: (convolve(*operands), operands), _convolve_backward)


def advance(
    pool: jax.Array, layer: jax.Array, tokens: Tokens, rows: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Does what either function of `decode.py` does, on a single device."""
    arguments = *(jnp.asarray(x, jnp.int32) for x in (layer, rows, positions)), *tokens, pool
    outputs, pool = _call("maxtext_delta_advance", arguments, [tokens.values, pool], {8: 1})
    return outputs, pool
