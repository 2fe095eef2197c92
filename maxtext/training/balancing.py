"""Measures how evenly the experts are used, and updates the routers' biases to balance them."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from maxtext.models import params as trees
from maxtext.models.stack import Loads
from maxtext.models.weights import Tree
from maxtext.reporting import expert_load


@dataclasses.dataclass(frozen=True)
class Balancing:
    """DeepSeek-V3's load balancing without an auxiliary loss.

    Attributes:
      biases: The path of each router bias that is trained, with the numbers of its layers.
      rate: Each step adds this to the bias of an expert with less than the mean load, and subtracts
        it from that of an expert with more.
    """

    biases: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    rate: float = 0.0

    def moved_biases(self, params: Tree, loads: Loads, is_skipped: jax.typing.ArrayLike) -> Tree:
        """Returns the biases after a step, from the model's parameters before it.

        They replace the optimizer's results, so weight decay never reaches them.
        """
        biases = {path: trees.subtree(params, path) for path in self.biases}
        if self.rate:
            rate = jnp.where(is_skipped, 0, self.rate)
            for path, layers in self.biases.items():
                chosen = loads[layers].chosen
                directions = jnp.sign(chosen.mean(-1, keepdims=True) - chosen)
                biases[path] += rate * directions.T.reshape(biases[path].shape)
        return trees.unflatten(biases)


def load_metrics(loads: Loads) -> dict[str, jax.Array]:
    """Returns a step's metrics of the load, of which one is a table. Empty for a dense model."""
    if not loads:
        return {}
    layers = [layer for own in loads for layer in own]
    order = jnp.array(sorted(range(len(layers)), key=layers.__getitem__))
    chosen = jnp.concatenate([load.chosen for load in loads.values()])[order]
    relative = chosen * chosen.shape[1] / jnp.maximum(chosen.sum(1, keepdims=True), 1)
    dropped = sum(load.dropped.sum() for load in loads.values())
    return {
        expert_load.BUSIEST: relative.max(),
        expert_load.IDLEST: relative.min(),
        expert_load.DROPPED: dropped / jnp.maximum(chosen.sum(), 1),
        expert_load.TABLE: chosen,
    }
