"""Runs a segment of the stack with Linen's `nn.scan` and `nn.remat`, on bridged NNX blocks."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import linen as nn

from maxtext.models.block import Aux, Block
from maxtext.models.config import BlockConfig, ModelConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context
from maxtext.models.stack import Segment
from maxtext.models.weights import LAYER_AXIS


class Cycle(nn.Module):
    """Applies blocks in order. Block i takes its parameters from "block_i"."""

    config: ModelConfig
    blocks: tuple[BlockConfig, ...]
    keep_features: bool
    is_in_scan: bool

    @nn.compact
    def __call__(
        self, x: jax.Array, contexts: Sequence[Context], layers: Sequence[jax.Array]
    ) -> tuple[jax.Array, Sequence[Aux]]:
        config, bridge, results = self.config, nnx.bridge.ToLinen, []
        if config.remat:
            bridge = nn.remat(bridge, policy=config.remat, prevent_cse=not self.is_in_scan)
        for index, block in enumerate(self.blocks):
            arguments = block, config.width, config.options, self.keep_features
            module = bridge(Block, arguments, skip_rng=True, name=f"block_{index}")
            x, aux = module(x, contexts[index], layers[index])
            results.append(aux)
        return x, results


def run_segment(
    keep_features: bool, config: ModelConfig, segment: Segment, x: jax.Array
) -> tuple[jax.Array, Sequence[Aux]]:
    """Returns the segment's output for x, and each block's `Aux`."""
    cycle: Any = Cycle
    if segment.is_scanned:
        cycle = nn.scan(
            Cycle,
            variable_axes={"params": LAYER_AXIS},
            in_axes=(nn.broadcast, 0),
            unroll=config.unroll,
        )
    params = {f"block_{index}": own for index, own in enumerate(segment.params)}
    module = cycle(config, segment.blocks, keep_features, segment.is_in_scan)
    return module.apply({"params": params}, x, segment.contexts, segment.layers)
