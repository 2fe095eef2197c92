"""Runs one segment of the model's blocks (see `stack.py`) with `nnx.scan` and `nnx.remat`."""

from collections.abc import Sequence

import jax

from maxtext.models.block import Aux, Block
from maxtext.models.config import ModelConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context
from maxtext.models.stack import Segment
from maxtext.models.weights import LAYER_AXIS


def run_segment(
    keep_features: bool, config: ModelConfig, segment: Segment, x: jax.Array
) -> tuple[jax.Array, Sequence[Aux]]:
    """Returns the segment's output for x, and each block's `Aux`."""
    blocks = [Block(block, config.width, config.options, keep_features) for block in segment.blocks]
    for block, params in zip(blocks, segment.params, strict=True):
        nnx.update(block, params)
    run_block = _run_block
    if config.remat:
        run_block = nnx.remat(run_block, policy=config.remat, prevent_cse=not segment.is_in_scan)

    def run_cycle(
        blocks: Sequence[Block], x: jax.Array, contexts: Sequence[Context], layers: Sequence
    ) -> tuple[jax.Array, Sequence[Aux]]:
        results = []
        for block, context, layer in zip(blocks, contexts, layers, strict=True):
            x, aux = run_block(block, x, context, layer)
            results.append(aux)
        return x, results

    run = run_cycle
    if segment.is_scanned:
        run = nnx.scan(run_cycle, in_axes=(LAYER_AXIS, nnx.Carry, None, 0), unroll=config.unroll)
    return run(blocks, x, segment.contexts, segment.layers)


def _run_block(
    block: Block, x: jax.Array, context: Context, layer: jax.Array
) -> tuple[jax.Array, Aux]:
    return block(x, context, layer)
