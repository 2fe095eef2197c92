"""The interface between the step and a job's loss."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from maxtext.data.batch import Batch
from maxtext.models.model import Forward
from maxtext.models.stack import Loads
from maxtext.models.weights import Tree
from maxtext.reporting.losses import Loss
from maxtext.reporting.reporter import Headline

EPSILON = 1e-8  # Added to a summed weight before dividing by it.


@dataclasses.dataclass(frozen=True)
class StepContext:
    """What an objective may depend on besides the parameters and the batch.

    Attributes:
      dropout_keys: uint32 [B], one for each row; None in evaluation.
      progress: the share of the run's steps that are made, from 0 to 1.
      frozen: the parameters of the job's frozen models, by name.
    """

    dropout_keys: jax.Array | None = None
    progress: Any = 0.0
    frozen: Mapping[str, Tree] = dataclasses.field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossSums:
    """An objective's scalars for one batch.

    They are sums, not means. The step adds them up over microbatches and devices and divides
    once, so a run does not depend on how its rows are split.

    Attributes:
      loss: the sum that is minimised.
      weight: what it is divided by, such as the number of tokens or of pairs. Never negative.
      metrics: other sums, which are reported after the same division. The name "x" is reported
        as "learning/x"; a name with a slash stays as it is.
      microbatch_means: other sums. Training divides each by its own microbatch's weight, and
        reports the total over the microbatches, as MaxText does with its z-loss.
      loads: of the model's experts.
    """

    loss: jax.Array
    weight: jax.Array
    metrics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    microbatch_means: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    loads: Loads = dataclasses.field(default_factory=dict)

    def with_auxiliary(self, forward: Forward, row_weights: jax.Array) -> "LossSums":
        """Returns these sums with the model's auxiliary losses added and named, and its loads.

        `row_weights` is [B]: each row's part of `weight`. A row of padding then counts nothing.
        """
        sums = {name: (values * row_weights).sum() for name, values in forward.row_losses.items()}
        loss, metrics = sum(sums.values(), start=self.loss), self.metrics | sums
        return dataclasses.replace(self, loss=loss, metrics=metrics, loads=forward.loads)


class Objective(abc.ABC):
    """A job's loss, its evaluation, and what it adds to the log. Only the loss is required."""

    @abc.abstractmethod
    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Returns the sums for a training batch. It is traced, and differentiated by `params`."""

    def evaluate(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Returns the sums for a held-out batch. A metric "x" gives "eval/x" and "eval/avg_x"."""
        return self(params, batch, context)

    def losses(self) -> list[Loss]:
        """Says what its losses are, the main one first, so that reports compare only like ones.

        A loss that is not declared gets a chart of its own, and is compared with no other run's.
        """
        return []

    def headline(self) -> Headline | None:
        """Returns what the log shows beside the loss. None: it is a cross entropy's perplexity."""
        return None

    def step_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns more metrics for a step, derived on the host from those that it has."""
        return {}

    def eval_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns more metrics for an evaluation, derived from its "eval/..." metrics."""
        return {}

    def log_line(self, metrics: Mapping[str, float]) -> str:
        """Returns a line to log after a step's own, or an empty string for none."""
        return ""
