"""What a job minimises."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from maxtext.data.batch import Batch
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.training.losses.cross_entropy import summed_loss

EPSILON = 1e-8  # Added to a summed weight before dividing by it.


class Given(NamedTuple):
    """What an objective may depend on besides the parameters and the batch."""

    keys: jax.Array | None = None  # For dropout, one for each row; None in evaluation.
    progress: Any = 0.0  # The share of the run's steps that are made.
    frozen: Tree | None = None  # Weights that are neither trained nor saved: a teacher's.


class Outcome(NamedTuple):
    """Sums, not means: the step divides once, over all microbatches and devices."""

    loss: jax.Array
    weight: jax.Array
    z_loss: jax.Array
    metrics: dict[str, jax.Array]  # Divided as the loss is.


Objective = Callable[[Tree, Batch, Given], Outcome]


def next_token(model: Model, z_multiplier: float) -> Objective:
    def objective(params: Tree, batch: Batch, given: Given) -> Outcome:
        output = model.output(params, batch, given.keys)
        sums = summed_loss(output, batch.targets, batch.weights, z_multiplier)
        return Outcome(sums["loss"], batch.weights.sum(), sums["z_loss"], {})

    return objective
