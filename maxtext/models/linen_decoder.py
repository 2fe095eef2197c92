"""The same blocks, bridged, and stacked by Linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from maxtext.models import remat
from maxtext.models.block import Block, Context
from maxtext.models.config import ModelConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.weights import LAYER_AXIS, Tree


class Decoder(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Any]:
        config, layer = self.config, nnx.bridge.ToLinen
        if config.remat_policy != "none":
            policy = remat.policy(config.remat_policy)
            layer = nn.remat(layer, policy=policy, prevent_cse=not config.scan_layers)
        if config.scan_layers:
            stack = nn.scan(
                layer,
                variable_axes={"params": LAYER_AXIS},
                in_axes=(nn.broadcast, 0),
                unroll=config.unroll,
            )
            blocks = stack(Block, (config.block,), skip_rng=True, name="layers")
            return blocks(x, context, jnp.arange(config.layers))
        features = []
        for index in range(config.layers):
            block = layer(Block, (config.block,), skip_rng=True, name=f"layers_{index}")
            x, feature = block(x, context, jnp.int32(index))
            features.append(feature)
        return x, features


def apply(config: ModelConfig, params: Tree, x: jax.Array, context: Context) -> tuple[Any, Any]:
    return Decoder(config).apply({"params": params}, x, context)
