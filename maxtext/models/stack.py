"""Runs a model's blocks in order, and collects what they return beside their outputs.

That is their auxiliary losses, their attention outputs for distillation (features), and the number
of tokens that chose each expert (loads).

`walk` divides the blocks into segments. Its caller passes the function that runs a segment, so that
NNX and Linen share this code.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from maxtext.models.block import Aux, add_losses
from maxtext.models.config import BlockConfig
from maxtext.models.layers.base import Context, Load, RowLosses
from maxtext.models.params import Stacking
from maxtext.models.weights import Tree

# The experts' load in each scanned stack of layers, or in each layer if the model is not scanned.
# A key is the numbers of those layers, in the order of the first axis of its `Load`.
Loads = dict[tuple[int, ...], Load]


@dataclasses.dataclass(frozen=True)
class Segment:
    """Blocks that one call runs: a group's cycle under a scan, or else a single block.

    Each tuple has an entry for each block of the cycle. Under a scan, a block's parameters are
    stacked at LAYER_AXIS and its `layers` are [repeats]. Otherwise the parameters are those of one
    layer, and `layers` is a scalar.
    """

    blocks: tuple[BlockConfig, ...]
    params: tuple[Tree, ...]
    contexts: tuple[Context, ...]
    layers: tuple[np.ndarray, ...]  # The block's numbers in the model.
    is_in_scan: bool = False  # It stays true for a single repeat that is cut from a scan.
    is_pipelined: bool = False

    @property
    def is_scanned(self) -> bool:
        """Whether the blocks are repeated by a scan."""
        return self.layers[0].ndim == 1


# Runs a segment on x. Returns the new x, and an `Aux` for each block.
RunSegment = Callable[[Segment, jax.Array], tuple[jax.Array, Sequence[Aux]]]


def prepare_contexts(stacking: Stacking, context: Context) -> list[Context]:
    """Returns a context for each of `stacking.stacks`, with its window's mask and RoPE tables.

    Those are computed here, outside the scan, and only once for mixers with equal configs.
    """
    mixers = [stack.block.mixer for stack in stacking.stacks]
    prepared = {mixer: mixer.prepare(context) for mixer in dict.fromkeys(mixers)}
    return [prepared[mixer] for mixer in mixers]


def walk(
    stacking: Stacking,
    params: Tree,
    x: jax.Array,
    contexts: Sequence[Context],
    run: RunSegment,
    *,
    scanned: bool,
    feature_layers: Sequence[int] = (),
    pipelined_group: int | None = None,
) -> tuple[jax.Array, RowLosses, list[jax.Array], Loads]:
    """Runs every block on x, [B, T, E], in order.

    The pipelined group is one segment, even if the model is not scanned.

    Returns:
      The last block's output; the auxiliary losses, summed over the blocks; the features of
      `feature_layers`, which `run` must keep; and the experts' loads.
    """
    losses: RowLosses = {}
    loads: Loads = {}
    features = {}
    for segment in _segments(stacking, params, contexts, scanned, pipelined_group):
        x, results = run(segment, x)
        for layers, aux in zip(segment.layers, results, strict=True):
            own = {k: x.sum(0) if layers.ndim else x for k, x in aux.row_losses.items()}
            losses = add_losses(losses, own)
            # The index is (repeat,) under a scan, and () otherwise.
            for index, layer in np.ndenumerate(layers):
                if layer in feature_layers:
                    assert aux.features is not None
                    features[int(layer)] = aux.features[index]
            if aux.load is not None:
                chosen, dropped = (by_row.sum(layers.ndim) for by_row in aux.load)
                load = Load(chosen.reshape(layers.size, -1), dropped.reshape(layers.size))
                loads |= _by_array(load, layers.ravel().tolist(), scanned)
    return x, losses, [features[layer] for layer in feature_layers], loads


def _by_array(load: Load, layers: list[int], scanned: bool) -> Loads:
    if scanned:
        return {tuple(layers): load}
    return {(layer,): Load(*(x[i : i + 1] for x in load)) for i, layer in enumerate(layers)}


def _segments(
    stacking: Stacking,
    params: Tree,
    contexts: Sequence[Context],
    scanned: bool,
    pipelined_group: int | None,
) -> Iterator[Segment]:
    context_of = dict(zip(stacking.stacks, contexts, strict=True))
    for group, stacks in enumerate(stacking.groups):
        if (scanned and stacks[0].is_stacked) or group == pipelined_group:
            yield Segment(
                tuple(stack.block for stack in stacks),
                tuple(stack.stacked_params(params, scanned) for stack in stacks),
                tuple(context_of[stack] for stack in stacks),
                tuple(np.array(stack.layers, np.int32) for stack in stacks),
                is_in_scan=True,
                is_pipelined=group == pipelined_group,
            )
            continue
        for repeat in range(len(stacks[0].layers)):
            for stack in stacks:
                own = stack.params_at(params, stack.path if scanned else stack.layer_paths[repeat])
                layer = np.array(stack.layers[repeat], np.int32)
                yield Segment((stack.block,), (own,), (context_of[stack],), (layer,))
