"""The small layers. Each computes in the dtype of its input."""

import enum
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import struct

from maxtext.models import hash_rng
from maxtext.models.config import DenseConfig, NormConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.weights import Weight
from maxtext.parallel import matmul
from maxtext.parallel.axes import constrain

Dimensions = Mapping[str | None, int]  # Logical axis -> length, in order.


class Dense(nnx.Module):
    """Contracts the input's last dimensions. Initial values have variance gain^2 / fan-in."""

    def __init__(
        self,
        inputs: Dimensions,
        outputs: Dimensions,
        config: DenseConfig,
        *,
        gain: float = 1.0,
        truncated: bool = False,
    ) -> None:
        self.contracted = len(inputs)
        self.config = config
        shape, std = (*inputs.values(), *outputs.values()), gain / math.prod(inputs.values()) ** 0.5
        self.kernel = nnx.Param(Weight(shape, (*inputs, *outputs), std=std, truncated=truncated))
        if config.bias:
            self.bias = nnx.Param(Weight(tuple(outputs.values()), tuple(outputs)))
        if rank := config.lora_rank:  # The product starts at zero, so the model starts unchanged.
            std = (3 * math.prod(inputs.values())) ** -0.5
            self.lora_a = nnx.Param(Weight((*inputs.values(), rank), (*inputs, None), std=std))
            self.lora_b = nnx.Param(Weight((rank, *outputs.values()), (None, *outputs)))

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel[...]
        if self.config.quantization:
            from maxtext.models.quantization import quantized_dot  # Loads Qwix.

            dimensions = matmul.dimensions(x, self.contracted)
            y = quantized_dot(x, kernel.astype(x.dtype), dimensions, self.config.quantization)
        else:
            y = matmul.dense(x, kernel, self.contracted)
        if self.config.lora_rank:
            narrow = matmul.dense(x, self.lora_a[...], self.contracted) * self.config.lora_scale
            y += matmul.dense(narrow, self.lora_b[...], 1)
        return y + self.bias[...].astype(x.dtype) if self.config.bias else y


class Norm(nnx.Module):
    def __init__(self, size: int, config: NormConfig) -> None:
        self.config = config
        self.scale = nnx.Param(Weight((size,), ("norm",), mean=0.0 if config.layer_norm else 1.0))
        if config.layer_norm:
            self.bias = nnx.Param(Weight((size,), ("norm",)))

    def __call__(self, x: jax.Array) -> jax.Array:
        y, scale = x.astype(jnp.float32), self.scale[...].astype(jnp.float32)
        if self.config.layer_norm:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.config.epsilon)
        y = y * (1 + scale) + self.bias[...] if self.config.layer_norm else y * scale
        return y.astype(x.dtype)


class Embed(nnx.Module):
    def __init__(self, entries: int, width: int, dtype: str, one_hot: bool) -> None:
        self.dtype, self.one_hot = dtype, one_hot
        self.embedding = nnx.Param(Weight((entries, width), ("vocab", "embed"), std=1.0))

    def __call__(self, ids: jax.Array) -> jax.Array:
        # Gathered first. Left split by width, it would make XLA gather every device's tokens.
        table = constrain(self.embedding[...], "vocab", None)
        if self.one_hot:
            return jax.nn.one_hot(ids, len(table), dtype=self.dtype) @ table.astype(self.dtype)
        # Cast after the lookup: the gradient of a frequent token is then summed in full precision.
        return table[ids].astype(self.dtype)


class Site(enum.IntEnum):
    EMBEDDING, MLP, BLOCK, OUTPUT = range(4)


@struct.dataclass
class Dropout:
    """Keys are arguments, one for each row, so a mask does not depend on the mesh or the API."""

    keys: jax.Array | None  # [B]; None switches dropout off.
    rate: float = struct.field(pytree_node=False)

    def fold_in(self, number: jax.Array | int) -> "Dropout":
        if self.keys is None:
            return self
        return Dropout(hash_rng.fold_in(self.keys, number), self.rate)

    def __call__(self, x: jax.Array, site: Site) -> jax.Array:
        """One mask serves all tokens of a row, as in MaxText."""
        keys = self.fold_in(int(site)).keys
        if keys is None:
            return x
        bits = hash_rng.bits(keys[:, None, None], jnp.arange(x.shape[-1], dtype=jnp.uint32))
        return jnp.where(bits >= jnp.uint32(self.rate * 2**32), x / (1 - self.rate), 0)
