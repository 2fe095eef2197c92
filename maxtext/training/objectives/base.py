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
      dropout_keys: One random key for each row, for `Model.forward`. It is None in evaluation.
      progress: The share of the run's steps that are done, from 0 to 1. It is 0 in evaluation.
      frozen: The parameters of the job's frozen models, by name.
    """

    dropout_keys: jax.Array | None = None
    progress: Any = 0.0
    frozen: Mapping[str, Tree] = dataclasses.field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossSums:
    """What an objective returns for one batch: scalars that are sums, not means.

    The training step adds them up over microbatches and devices, and divides once. So a run does
    not depend on how its rows are split.

    Attributes:
      loss: The sum that is minimised.
      weight: What the loss is divided by, such as the number of tokens or of pairs. It must not be
        negative.
      metrics: Other sums by name, which are reported after the same division. The name `x` is
        reported as `learning/x`, and a name with a slash stays as it is.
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
        """Returns these sums with the model's auxiliary losses added.

        A mixture of experts needs this for its load balancing, and it does nothing for a dense
        model. `row_weights`, [rows], is each row's part of `weight`, so padding counts nothing.
        """
        sums = {name: (values * row_weights).sum() for name, values in forward.row_losses.items()}
        loss, metrics = sum(sums.values(), start=self.loss), self.metrics | sums
        return dataclasses.replace(self, loss=loss, metrics=metrics, loads=forward.loads)


class Objective(abc.ABC):
    """A loss function. Subclass it, and return an instance from `JobDefinition.objective`.

    Its methods are traced by JAX. They may be called on any subset of a step's rows, so a row's
    loss must not depend on the other rows.
    """

    @abc.abstractmethod
    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Returns the sums for a training batch. The loss is differentiated by `params`."""

    def evaluate(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Returns the sums for a held-out batch. By default they are those of training.

        The mean of a metric `x` is reported as `eval/avg_x`.
        """
        return self(params, batch, context)

    def losses(self) -> list[Loss]:
        """Says what its losses are, the main one first, so that reports compare only like ones.

        A loss that is not declared gets a chart of its own, and is compared with no other run's.
        """
        return []

    def headline(self) -> Headline | None:
        """Returns what the log shows beside the loss.

        None says that the loss is a cross entropy, so the log shows its perplexity.
        """
        return Headline({}, {}, {})

    def step_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns more metrics for a step, derived on the host from those that it has."""
        return {}

    def eval_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns more metrics for an evaluation, derived from its "eval/..." metrics."""
        return {}

    def log_line(self, metrics: Mapping[str, float]) -> str:
        """Returns a line to log after a step's own, or an empty string for none."""
        return ""
