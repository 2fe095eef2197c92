"""The dense layer. Quantisation and LoRA live here, so every layer that is built on it has both."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from maxtext import _compat
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import LayerOptions
from maxtext.models.weights import Role, Weight
from maxtext.parallel import matmul

Dimensions = Mapping[str | None, int]  # Logical axis -> length, in order.
# The dtype of the operands, and that of the incoming gradient, which needs the wider range.
_QUANTIZED = {"int8": (jnp.int8, jnp.int8), "fp8": (jnp.float8_e4m3fn, jnp.float8_e5m2)}


class Dense(nnx.Module):
    """Maps [..., *inputs] to [..., *outputs]. Initial values have variance gain^2 / fan-in."""

    def __init__(
        self,
        inputs: Dimensions,
        outputs: Dimensions,
        options: LayerOptions,
        *,
        bias: bool = False,
        gain: float = 1.0,
        truncated: bool = False,
        role: Role = Role.MATRIX,
    ) -> None:
        self.contracted, self.options, self.has_bias = len(inputs), options, bias
        fan_in = math.prod(inputs.values())
        self.kernel = _matrix(inputs, outputs, role, gain / fan_in**0.5, truncated)
        if bias:
            self.bias = nnx.Param(Weight(tuple(outputs.values()), tuple(outputs), Role.BIAS))
        if options.lora_rank:  # lora_b starts at zero, so the model starts unchanged.
            rank: Dimensions = {None: options.lora_rank}
            self.lora_a = _matrix(inputs, rank, Role.ADAPTER, (3 * fan_in) ** -0.5)
            self.lora_b = _matrix(rank, outputs, Role.ADAPTER, 0.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, options = self.kernel[...], self.options
        if options.quantization:
            dimensions = matmul.dimensions(x, self.contracted)
            dtypes = _QUANTIZED[options.quantization]
            y = _compat.quantized_dot_general(x, kernel.astype(x.dtype), dimensions, *dtypes)
            y = y.astype(x.dtype)
        else:
            y = matmul.dense(x, kernel, self.contracted)
        if options.lora_rank:
            narrow = matmul.dense(x, self.lora_a[...], self.contracted) * options.lora_scale
            y += matmul.dense(narrow, self.lora_b[...], 1)
        return y + self.bias[...].astype(x.dtype) if self.has_bias else y


def _matrix(
    inputs: Dimensions, outputs: Dimensions, role: Role, std: float, truncated: bool = False
) -> nnx.Param:
    shape, axes = (*inputs.values(), *outputs.values()), (*inputs, *outputs)
    return nnx.Param(Weight(shape, axes, role, len(inputs), std=std, truncated=truncated))
