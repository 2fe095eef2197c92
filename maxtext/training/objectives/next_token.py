"""Next-token prediction, for pre-training and supervised fine-tuning."""

import dataclasses

from maxtext.data.batch import Batch
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.reporting.losses import Loss, of_next_token
from maxtext.training.losses import cross_entropy, predictions
from maxtext.training.objectives.base import LossSums, Objective, StepContext


@dataclasses.dataclass(frozen=True)
class NextToken(Objective):
    """The weighted cross entropy of the next token, plus the z-loss and any auxiliary losses."""

    model: Model
    z_multiplier: float = 0.0

    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        forward = self.model.forward(params, batch, context.dropout_keys)
        output = forward.output
        sums = cross_entropy.summed_loss(output, batch.targets, batch.weights, self.z_multiplier)
        loss, weight = sums["loss"], batch.row_weights.sum()
        result = LossSums(loss, weight, {"lm_loss": loss}, {"z_loss": sums["z_loss"]})
        return result.with_auxiliary(forward, batch.row_weights)

    def evaluate(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Leaves the auxiliary losses out of the loss, so that exp(loss) is a perplexity."""
        forward = self.model.forward(params, batch)
        sums = predictions.summed(forward.output, batch.targets, batch.weights, self.z_multiplier)
        metrics = {"z_loss": sums["z_loss"], "correct": sums["correct"]}
        result = LossSums(sums["loss"], batch.row_weights.sum(), metrics)
        result = result.with_auxiliary(forward, batch.row_weights)
        return dataclasses.replace(result, loss=sums["loss"])

    def losses(self) -> list[Loss]:
        return of_next_token(has_z_loss=bool(self.z_multiplier))

    def headline(self) -> None:
        return None
