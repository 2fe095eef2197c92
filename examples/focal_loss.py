"""A new loss: focal loss, which counts a token for less the better it is predicted already.

From Python:       python examples/focal_loss.py
From the shell:    maxtext train demo.yml custom_job=examples/focal_loss.py run_name=focal

The same file works with `maxtext sft` and on any mesh, and its runs resume like any other.
"""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp

import maxtext
from maxtext.api_types import Frozen, Model, Setup, StepContext


@dataclasses.dataclass(frozen=True)
class FocalLoss(maxtext.Objective):
    """The cross entropy of each token, times (1 - its probability) ** gamma."""

    model: Model
    gamma: float

    def __call__(
        self, params: dict, batch: maxtext.Batch, context: StepContext
    ) -> maxtext.LossSums:
        forward = self.model.forward(params, batch, context.dropout_keys)
        logprobs = maxtext.token_logprobs(forward.output, batch.targets)
        focus = jnp.maximum(-jnp.expm1(logprobs), 1e-6) ** self.gamma
        # Return sums. The trainer divides them by the weight once, over all devices.
        sums = maxtext.LossSums(
            loss=-(batch.weights * focus * logprobs).sum(),
            weight=batch.row_weights.sum(),
            metrics={"cross_entropy": -(batch.weights * logprobs).sum()},
        )
        return sums.with_auxiliary(forward, batch.row_weights)


class Focal(maxtext.JobDefinition):
    """Replaces the loss, and leaves the rest of the job to the command."""

    gamma: float = 2.0  # Set it with custom_options.gamma=1.

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> FocalLoss:
        return FocalLoss(model, self.gamma)


if __name__ == "__main__":
    run = maxtext.train("train", "demo.yml", custom_job=Focal, run_name="focal", steps=30)
    for step in run.history[0], run.history[-1]:
        print(f"step {step['step']}: cross entropy {step['learning/cross_entropy']:.2f}")
