"""The GRPO loss. Its settings also give Dr. GRPO, DAPO and GSPO."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.data import answers
from maxtext.data.batch import Batch
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.reporting import completions
from maxtext.reporting.losses import TRAINING, Loss
from maxtext.reporting.reporter import Headline
from maxtext.training.objectives import scoring
from maxtext.training.objectives.base import LossSums, Objective, StepContext
from maxtext.training.objectives.frozen import Frozen

# Names in `Batch.extras`.
ADVANTAGE = "advantage"  # Of each completion.
SAMPLED = "sampled_logprobs"  # Of each token, as the sampler had them.
OLD = "old_logprobs"  # Of each token, under the weights that drew it. Only with several iterations.
_TOKENS, _CLIPPED = "completion_tokens", "pg_clipfrac"
_DIFFERENCE = "sampling/logprob_difference"


@dataclasses.dataclass(frozen=True)
class PolicyConfig:
    """The settings of the GRPO loss.

    Attributes:
      temperature: Divides the logits, as it did when the completions were sampled.
      beta: The weight of the KL penalty against the reference model.
      clip_low, clip_high: How far below and above 1 a probability ratio is clipped.
      by_sequence: Whether a completion has one ratio, the geometric mean of its tokens' (GSPO).
      mean: How the loss is averaged. "length" divides a completion's loss by its own length, and
        "limit" by `limit`. "tokens" averages over all the tokens of a step.
      limit: The greatest length of a completion.
      corrects_kl: Whether each token's KL is multiplied by its ratio.
    """

    temperature: float = 1.0
    beta: float = 0.0
    clip_low: float = 0.2
    clip_high: float = 0.2
    by_sequence: bool = False
    mean: str = "length"
    limit: int = 1
    corrects_kl: bool = False


class _OnRewards(Objective):
    """Reports the rewards beside the loss. The rollouts measure those, whatever the loss is."""

    def losses(self) -> list[Loss]:
        keys = ["reward_*", "penalty_*", "rl.overlong_buffer", "rl.latency_*"]
        return [
            Loss("Reward", completions.REWARD, keys),
            Loss("Held-out reward", completions.EVAL_REWARD, keys),
            Loss("Policy loss", TRAINING, ["rl.*", "custom_*"]),
        ]

    def headline(self) -> Headline:
        first = {"reward": completions.REWARD, "length": completions.LENGTH}
        held_out = {"reward": completions.EVAL_REWARD, "length": "eval/avg_length"}
        return Headline(first, {"kl": completions.KL}, held_out, evaluates_reward=True)


@dataclasses.dataclass(frozen=True)
class CustomPolicyLoss(_OnRewards):
    """A user's objective, reported as that of an RL run."""

    objective: Objective

    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        return self.objective(params, batch, context)


@dataclasses.dataclass(frozen=True)
class PolicyGradient(_OnRewards):
    """Raises the probability of each completion by its advantage, within the clipping.

    `reference` is None if the KL has no weight.
    """

    config: PolicyConfig
    model: Model
    reference: Frozen | None = None

    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        c, extras = self.config, batch.extras
        forward = self.model.forward(params, batch, context.dropout_keys)
        logprobs = scoring.answer_logprobs(forward.output, batch, c.temperature)
        log_ratios = logprobs - extras.get(OLD, jax.lax.stop_gradient(logprobs))
        lengths = jnp.maximum(batch.sequence_lengths, 1)[..., None]

        ratios = jnp.exp(
            log_ratios.sum(2, keepdims=True) / lengths if c.by_sequence else log_ratios
        )
        advantages = extras[ADVANTAGE][..., None]
        plain = ratios * advantages
        clipped = jnp.clip(ratios, 1 - c.clip_low, 1 + c.clip_high) * advantages
        losses = -jnp.where(clipped < plain, clipped, plain)
        values = {_TOKENS: 1.0, _CLIPPED: clipped < plain}
        values[_DIFFERENCE] = abs(extras.get(OLD, logprobs) - extras[SAMPLED])

        if self.reference is not None:
            of_reference = self.reference.output(params, batch, context)
            gaps = scoring.answer_logprobs(of_reference, batch, c.temperature) - logprobs
            # Schulman's k3 estimate. The plain log-ratio's gradient would ignore the reference.
            values["kl"] = (jnp.expm1(gaps) - gaps) * (jnp.exp(log_ratios) if c.corrects_kl else 1)
            losses = losses + c.beta * values["kl"]

        divisors: dict[str, Any] = {"length": lengths, "limit": c.limit, "tokens": 1}
        values["loss"] = losses / divisors[c.mean]
        mask = jnp.arange(logprobs.shape[2]) < batch.sequence_lengths[..., None]
        sums = {name: jnp.where(mask, x, 0).sum(dtype=jnp.float32) for name, x in values.items()}
        counted = batch.sequence_lengths if c.mean == "tokens" else extras[answers.IS_ANSWER]
        row_weights = counted.sum(1, dtype=jnp.float32)
        result = LossSums(sums.pop("loss"), row_weights.sum(), sums)
        return result.with_auxiliary(forward, row_weights)

    def step_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Turns the sums over tokens into means over them, whatever the loss is a mean over."""
        per_weight = metrics[_TOKENS]
        names = [name for name in ("kl", _CLIPPED, _DIFFERENCE) if name in metrics]
        means = {name: metrics[name] / (per_weight or 1) for name in names}
        tokens = round(per_weight * metrics["total_weights"])
        return means | {"total_weights": tokens, _TOKENS: tokens}
