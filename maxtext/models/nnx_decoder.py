"""The blocks, stacked by NNX."""

from typing import Any

import jax
import jax.numpy as jnp

from maxtext.models import remat
from maxtext.models.block import Block, Context
from maxtext.models.config import ModelConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.weights import LAYER_AXIS, Tree


def _run(block: Block, x: jax.Array, context: Context, index: jax.Array) -> tuple[jax.Array, Any]:
    return block(x, context, index)


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        if config.scan_layers:
            self.layers = Block(config.block)
        else:
            for index in range(config.layers):
                setattr(self, f"layers_{index}", Block(config.block))

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Any]:
        config, run = self.config, _run
        if config.remat_policy != "none":
            policy = remat.policy(config.remat_policy)
            run = nnx.remat(run, policy=policy, prevent_cse=not config.scan_layers)
        if config.scan_layers:
            scan = nnx.scan(run, in_axes=(LAYER_AXIS, nnx.Carry, None, 0), unroll=config.unroll)
            return scan(self.layers, x, context, jnp.arange(config.layers))
        features = []
        for index in range(config.layers):
            x, feature = run(getattr(self, f"layers_{index}"), x, context, jnp.int32(index))
            features.append(feature)
        return x, features


def apply(config: ModelConfig, params: Tree, x: jax.Array, context: Context) -> tuple[Any, Any]:
    decoder = Decoder(config)
    nnx.update(decoder, params)
    return decoder(x, context)
