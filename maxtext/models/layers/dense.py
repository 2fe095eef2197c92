"""The dense layer. Quantisation and LoRA live here, so every layer that is built on it has both."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext import _compat
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import stored
from maxtext.models.layers.base import LayerOptions
from maxtext.models.layers.stored import StoredMatrix
from maxtext.models.remat import ADAPTER
from maxtext.models.weights import Role, Weight
from maxtext.parallel import matmul

Dimensions = Mapping[str | None, int]  # Logical axis -> length, in order.
# The dtype of the operands, and that of the incoming gradient, which needs the wider range.
QUANTIZED = {"int8": (jnp.int8, jnp.int8), "fp8": (jnp.float8_e4m3fn, jnp.float8_e5m2)}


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
        y = self._multiply(x)
        if self.options.lora_rank:
            narrow = _product(x, self.lora_a, self.contracted) * self.options.lora_scale
            y = _product(checkpoint_name(narrow, ADAPTER), self.lora_b, 1, add_to=y)
        return self._add_bias(y)

    def whole_kernel(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        """Returns the kernel with its adapter added, for a layer that must multiply otherwise."""
        kernel = _array(self.kernel)
        if self.options.lora_rank:
            change = jnp.tensordot(_array(self.lora_a), _array(self.lora_b), 1)
            kernel = kernel + self.options.lora_scale * change
        return kernel.astype(dtype)

    def _multiply(self, x: jax.Array) -> jax.Array:
        if not self.options.quantization:
            return _product(x, self.kernel, self.contracted)
        kernel, dimensions = _array(self.kernel), matmul.dimensions(x, self.contracted)
        dtypes = QUANTIZED[self.options.quantization]
        y = _compat.quantized_dot_general(x, kernel.astype(x.dtype), dimensions, *dtypes)
        return y.astype(x.dtype)

    def _add_bias(self, y: jax.Array) -> jax.Array:
        return y + self.bias[...].astype(y.dtype) if self.has_bias else y


def apply_each(layers: Sequence[Dense], x: jax.Array) -> list[jax.Array]:
    """Returns the output of each layer for the same x.

    When decoding, their products are one call, as each alone is too short to share among threads.
    """
    options, kernels = layers[0].options, [layer.kernel.get_value() for layer in layers]
    if options.quantization or not isinstance(kernels[0], StoredMatrix):
        return [layer(x) for layer in layers]
    adapters = [layer.lora_a.get_value() for layer in layers if options.lora_rank]
    ys = stored.products(x, kernels + adapters, x.dtype)
    for i, narrow in enumerate(ys[len(layers) :]):
        ys[i] += _product(narrow * options.lora_scale, layers[i].lora_b, 1)
    return [layer._add_bias(y) for layer, y in zip(layers, ys, strict=False)]


def _array(weight: nnx.Param) -> jax.Array:
    value = weight.get_value()
    return value.kernel() if isinstance(value, StoredMatrix) else value


def _product(
    x: jax.Array, weight: nnx.Param, contracted: int, add_to: jax.Array | None = None
) -> jax.Array:
    if not isinstance(matrix := weight.get_value(), StoredMatrix):
        return matmul.dense(x, matrix, contracted, add_to)
    (y,) = stored.products(x, [matrix], x.dtype)
    return y if add_to is None else add_to + y


def _matrix(
    inputs: Dimensions, outputs: Dimensions, role: Role, std: float, truncated: bool = False
) -> nnx.Param:
    shape, axes = (*inputs.values(), *outputs.values()), (*inputs, *outputs)
    return nnx.Param(Weight(shape, axes, role, len(inputs), std=std, truncated=truncated))
