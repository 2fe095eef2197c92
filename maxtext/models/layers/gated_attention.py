"""Attention with a sigmoid gate on each head's output, as in Qwen3-Next and Qwen3.5."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.attention import Attention, AttentionConfig, Cache
from maxtext.models.layers.base import Context, LayerOptions, RowLosses
from maxtext.models.layers.dense import Dense


@dataclasses.dataclass(frozen=True)
class GatedAttentionConfig(AttentionConfig):
    """An attention layer whose query projection also makes a gate for each element of a head.

    The sigmoid of the gates multiplies the head's output. As in MaxText, the FLOPs leave them out.
    """

    def build(self, width: int, options: LayerOptions) -> Any:
        return _Nested(GatedAttention(self, width, options))


class GatedAttention(Attention):
    """Attention with gates. As in MaxText, `out` takes the heads flattened into one axis."""

    def __init__(self, config: AttentionConfig, width: int, options: LayerOptions) -> None:
        super().__init__(config, width, options)
        with_gates = {"heads": config.heads, None: 2 * config.head_size}
        self.query = Dense({"embed": width}, with_gates, options, bias=config.qkv_bias)
        joined: Any = {"mlp": config.heads * config.head_size}
        self.out = Dense(joined, {"embed": width}, options, bias=config.out_bias)

    def _queries(self, projected: jax.Array) -> jax.Array:
        return projected[..., : self.config.head_size]

    def _output(self, y: jax.Array, projected: jax.Array) -> jax.Array:
        gates = jax.nn.sigmoid(projected[..., self.config.head_size :].astype(jnp.float32))
        return self.out((y * gates).astype(y.dtype).reshape(*y.shape[:2], -1))


class _Nested(nnx.Module):
    """Holds the layer one level down, where MaxText's checkpoints have its weights."""

    def __init__(self, attention: GatedAttention) -> None:
        self.attention = attention

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        return self.attention(x, context)

    def decode(
        self, x: jax.Array, context: Context, cache: Cache, layer: jax.Array
    ) -> tuple[jax.Array, Cache]:
        return self.attention.decode(x, context, cache, layer)
