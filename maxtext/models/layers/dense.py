"""The dense layer. Quantisation and LoRA live here, so every layer that is built on it has both."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext import _compat
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import quantized, stored
from maxtext.models.layers.base import LayerOptions
from maxtext.models.layers.quantized import Quantized
from maxtext.models.layers.stored import StoredMatrix
from maxtext.models.remat import ADAPTER
from maxtext.models.weights import Role, Weight
from maxtext.parallel import matmul

Dimensions = Mapping[str | None, int]  # Logical axis -> length, in order.
# The dtype of the operands, and that of the incoming gradient, which needs the wider range.
QUANTIZED = {"int8": (jnp.int8, jnp.int8), "fp8": (jnp.float8_e4m3fn, jnp.float8_e5m2)}


class Dense(nnx.Module):
    """A linear layer, as in `Dense({"embed": width}, {"mlp": 4 * width}, options)`.

    Use it in place of `nnx.Linear` in a layer of your own. It is sharded, and it has LoRA,
    quantisation and the fast CPU kernels. It maps [..., *inputs] to [..., *outputs].

    Args:
      inputs: The size of each input dimension, by its logical name. `Weight` lists the names.
      outputs: The same for the output dimensions.
      options: What `LayerConfig.build` was given.
      bias: Whether to add a bias, which starts at zero.
      gain: The kernel's initial values have the variance gain^2 / fan-in.
    """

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
        if options.weight_qtype:
            parts = quantized.declare(
                self.kernel.get_value(), options.weight_qtype, options.weight_tile
            )
            self.kernel, self.kernel_scale = map(nnx.Param, parts)
        if bias:
            self.bias = nnx.Param(Weight(tuple(outputs.values()), tuple(outputs), Role.BIAS))
        self.has_adapter = bool(options.lora_rank)
        if self.has_adapter:
            self.lora_a, self.lora_b = declare_adapter(inputs, outputs, options.lora_rank)

    def choose_adapters(self, path: str, options: LayerOptions) -> None:
        """Removes the LoRA adapter, unless `lora_modules` has this layer's path in its block."""
        if self.has_adapter and path not in (options.lora_modules or ()):
            self.has_adapter = False
            del self.lora_a, self.lora_b

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self._multiply(x)
        if self.has_adapter:
            narrow = _product(x, self.lora_a, self.contracted) * self.options.lora_scale
            y = _product(checkpoint_name(narrow, ADAPTER), self.lora_b, 1, add_to=y)
        return self._add_bias(y)

    def whole_kernel(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        """Returns the kernel with its adapter merged in, for a layer that does its own matmul."""
        is_quantized = self.options.weight_qtype
        kernel = self._quantized().widened(jnp.float32) if is_quantized else _array(self.kernel)
        if self.has_adapter:
            kernel = kernel + self.options.lora_scale * adapter_product(self.lora_a, self.lora_b)
        return kernel.astype(dtype)

    def _quantized(self) -> Quantized:
        parts = self.kernel.get_value(), self.kernel_scale.get_value()
        return Quantized(*parts, axis=self.contracted - 1)

    def _multiply(self, x: jax.Array) -> jax.Array:
        if self.options.weight_qtype:
            multiply = functools.partial(matmul.dense, contracted=self.contracted)
            return self._quantized().product(multiply, x)
        if not self.options.quantization:
            return _product(x, self.kernel, self.contracted)
        kernel, dimensions = _array(self.kernel), matmul.dimensions(x, self.contracted)
        dtypes = QUANTIZED[self.options.quantization]
        y = _compat.quantized_dot_general(x, kernel.astype(x.dtype), dimensions, *dtypes)
        return y.astype(x.dtype)

    def _add_bias(self, y: jax.Array) -> jax.Array:
        return y + self.bias[...].astype(y.dtype) if self.has_bias else y


def apply_each(layers: Sequence[Dense], x: jax.Array) -> list[jax.Array]:
    """Applies each of the layers to the same x, and returns their outputs.

    When decoding, it makes one call for all of them, because each product alone is too small to
    split among a CPU's threads.
    """
    options, kernels = layers[0].options, [layer.kernel.get_value() for layer in layers]
    if options.quantization or options.weight_qtype or not isinstance(kernels[0], StoredMatrix):
        return [layer(x) for layer in layers]
    adapters = {i: layer.lora_a.get_value() for i, layer in enumerate(layers) if layer.has_adapter}
    ys = stored.products(x, [*kernels, *adapters.values()], x.dtype)
    for i, narrow in zip(adapters, ys[len(layers) :], strict=True):
        ys[i] += _product(narrow * options.lora_scale, layers[i].lora_b, 1)
    return [layer._add_bias(y) for layer, y in zip(layers, ys, strict=False)]


def declare_adapter(
    inputs: Dimensions, outputs: Dimensions, rank: int
) -> tuple[nnx.Param, nnx.Param]:
    """Returns LoRA's two matrices. The second starts at zero, so the model starts unchanged."""
    narrow: Dimensions = {None: rank}
    std = (3 * math.prod(inputs.values())) ** -0.5
    return _matrix(inputs, narrow, Role.ADAPTER, std), _matrix(narrow, outputs, Role.ADAPTER, 0.0)


def adapter_product(lora_a: nnx.Param, lora_b: nnx.Param) -> jax.Array:
    """Returns the product of an adapter's matrices, which is shaped like its kernel."""
    return jnp.tensordot(_array(lora_a), _array(lora_b), 1)


def _array(weight: nnx.Param) -> jax.Array:
    value = weight.get_value()
    if isinstance(value, matmul.LayerOfStack):
        return value.kernel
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
