"""One transformer block. Attribute names are the paths in MaxText's checkpoints."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.config import BlockConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import Dense, Dimensions, Dropout, Norm, Site
from maxtext.models.rope import Rotation
from maxtext.parallel.attention import sharded_attention
from maxtext.parallel.axes import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda x: x,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,  # The tanh form.
    "relu": jax.nn.relu,
}


@struct.dataclass
class Context:
    """What every block needs to know about the batch."""

    mask: jax.Array  # [B, T]
    rotation: Rotation | None
    dropout: Dropout
    offset: jax.Array | None = None  # Where these tokens go in a cache.
    wants_features: bool = struct.field(default=False, pytree_node=False)


class Cache(NamedTuple):
    """Of one block, while generating. Both are [1, room, K, D]."""

    keys: jax.Array
    values: jax.Array


class Attention(nnx.Module):
    def __init__(self, config: BlockConfig) -> None:
        self.config = own = config.attention
        embed: Dimensions = {"embed": config.width}
        heads: Dimensions = {"heads": own.heads, "head_size": own.head_size}
        kv_heads: Dimensions = {"heads": own.kv_heads, "head_size": own.head_size}
        dense = dataclasses.replace(config.dense, bias=config.dense.bias or own.qkv_bias)
        self.scale = 1.0 if own.folded_scale else own.head_size**-0.5
        if own.fused_qkv:
            self.qkv_proj = Dense(embed, {None: 3, **heads}, dense)
        else:
            self.query = Dense(embed, heads, dense, gain=own.head_size**-0.5 / self.scale)
            self.key = Dense(embed, kv_heads, dense)
            self.value = Dense(embed, kv_heads, dense)
        if own.qk_norm:
            self.query_norm = Norm(own.head_size, config.norm)
            self.key_norm = Norm(own.head_size, config.norm)
        self.out = Dense(heads, embed, config.dense)

    def __call__(
        self, x: jax.Array, context: Context, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        if self.config.fused_qkv:
            projections = jnp.unstack(self.qkv_proj(x), axis=2)
        else:
            projections = self.query(x), self.key(x), self.value(x)
        q, k, v = (
            checkpoint_name(constrain(y, "batch", "length", "heads", None), "qkv")
            for y in projections
        )
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if context.rotation is not None:
            q, k = context.rotation(q), context.rotation(k)
        if cache is not None and context.offset is not None:
            pairs = zip(cache, (k, v), strict=True)
            k, v = cache = Cache(
                *(jax.lax.dynamic_update_slice_in_dim(*pair, context.offset, 1) for pair in pairs)
            )
        y = sharded_attention(
            q, k, v, context.mask, self.scale, self.config.backend, context.offset
        )
        return checkpoint_name(self.out(y), "attention_out"), cache


class Mlp(nnx.Module):
    """The product of one activated projection for each activation, projected back."""

    def __init__(self, config: BlockConfig) -> None:
        embed: Dimensions = {"embed": config.width}
        hidden: Dimensions = {"mlp": config.mlp_width}
        self.has_norm = config.family.mlp_norm is None
        if self.has_norm:
            self.mlp_layer_norm = Norm(config.width, config.norm)
        self.branches = tuple(
            ("wi" if len(config.activations) == 1 else f"wi_{index}", activation)
            for index, activation in enumerate(config.activations)
        )
        for name, _ in self.branches:
            setattr(self, name, Dense(embed, hidden, config.dense, truncated=True))
        self.wo = Dense(hidden, embed, config.dense, truncated=True)

    def __call__(self, x: jax.Array, dropout: Dropout) -> jax.Array:
        if self.has_norm:
            x = self.mlp_layer_norm(x)
        first, *others = (
            ACTIVATIONS[activation](checkpoint_name(getattr(self, name)(x), "mlp_in"))
            for name, activation in self.branches
        )
        hidden = constrain(math.prod(others, start=first), "batch", "length", "mlp")
        return checkpoint_name(self.wo(dropout(hidden, Site.MLP)), "mlp_out")


class Block(nnx.Module):
    def __init__(self, config: BlockConfig) -> None:
        self.family = config.family
        for name in filter(None, [self.family.attention_norm, self.family.mlp_norm]):
            setattr(self, name, Norm(config.width, config.norm))
        self.self_attention = Attention(config)
        self.mlp = Mlp(config)

    def __call__(
        self, x: jax.Array, context: Context, index: jax.Array, cache: Cache | None = None
    ) -> tuple[jax.Array, Any]:
        """As in a scan over layers. The second result is the attention's output, or the cache."""
        dropout = context.dropout.fold_in(index + 1)  # 0 is for the sites outside the blocks.
        attended, cache = self.self_attention(
            self._norm(self.family.attention_norm, x), context, cache
        )
        x = constrain(x + attended, "batch", "length", None)
        x += self.mlp(self._norm(self.family.mlp_norm, x), dropout)
        if self.family.dropout_after_block:
            x = dropout(x, Site.BLOCK)
        return constrain(x, "batch", "length", None), attended if context.wants_features else cache

    def _norm(self, name: str | None, x: jax.Array) -> jax.Array:
        return getattr(self, name)(x) if name else x
