"""Preference tuning: DPO, its robust form, IPO and ORPO. Each is a mean over pairs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.data import answers
from maxtext.data.answers import Group, Scored
from maxtext.data.batch import Batch
from maxtext.data.datasets.pairs import Pair
from maxtext.data.trees import TokenPath
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.reporting.losses import EVALUATION, TRAINING, Loss
from maxtext.reporting.reporter import Headline
from maxtext.training.objectives import scoring
from maxtext.training.objectives.base import LossSums, Objective, StepContext
from maxtext.training.objectives.frozen import Frozen

_CACHED, _NLL_SCALE = "reference_logprob", "nll_scale"  # Names in `Batch.extras`.
_NEARLY_CERTAIN = -1e-7  # A mean log-probability of 0 would have infinite odds.


@dataclasses.dataclass(frozen=True)
class PreferenceConfig:
    """The loss, and what it needs a batch to hold.

    Attributes:
      algorithm: "dpo", "robust", "ipo" or "orpo".
      beta: scales the log-ratios to the reference; or for ORPO, weights its odds-ratio term.
      smoothing: the share of the preferences that are taken to be wrong.
      nll_by_pair: ORPO averages its cross entropy within each pair, and not over a step's tokens.
      has_cached_reference: the pairs carry the reference's log-probabilities.
    """

    algorithm: str = "dpo"
    beta: float = 0.1
    smoothing: float = 0.0
    nll_by_pair: bool = False
    has_cached_reference: bool = False

    @property
    def is_orpo(self) -> bool:
        """Whether the loss is ORPO's, which has no reference model."""
        return self.algorithm == "orpo"

    @property
    def answers_in_a_pair(self) -> int:
        """ORPO's cross entropy covers the prompt, which is then scored as a third answer."""
        return 3 if self.is_orpo else 2

    @property
    def numbers(self) -> list[str]:
        """The names of the values that each answer carries."""
        return [_NLL_SCALE] if self.is_orpo else [_CACHED] if self.has_cached_reference else []

    def groups(self, pairs: Sequence[Pair]) -> list[Group]:
        """Returns the answers of a step's pairs, with those values."""
        if self.is_orpo:
            sizes = np.array([len(pair.prompt) - 1 + len(pair.chosen) for pair in pairs])
            scales = 1 / sizes if self.nll_by_pair else np.full(len(pairs), 1 / sizes.mean())
            return [
                [Scored([path], {_NLL_SCALE: scale}) for path in (*pair.paths, _prompt(pair))]
                for pair, scale in zip(pairs, scales, strict=True)
            ]
        return [
            [
                Scored([path], {} if pair.reference is None else {_CACHED: pair.reference[i]})
                for i, path in enumerate(pair.paths)
            ]
            for pair in pairs
        ]


def _prompt(pair: Pair) -> TokenPath:
    return answers.after(pair.prompt[:1], pair.prompt[1:])


@dataclasses.dataclass(frozen=True)
class Preference(Objective):
    """Raises the chosen answer's probability over the rejected one's.

    `reference` is None if the loss needs none, or the pairs carry its log-probabilities.
    """

    config: PreferenceConfig
    model: Model
    reference: Frozen | None = None

    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        forward = self.model.forward(params, batch, context.dropout_keys)
        logprobs = self._by_pair(scoring.answer_logprobs(forward.output, batch).sum(2))
        lengths = self._by_pair(batch.sequence_lengths)
        if self.config.is_orpo:
            values = self._orpo(logprobs, lengths, self._by_pair(batch.extras[_NLL_SCALE])[0])
        else:
            values = self._dpo(logprobs - self._of_reference(params, batch, context), lengths)
        chosen, rejected = values["rewards/chosen"], values["rewards/rejected"]
        values |= {
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "logps/chosen": logprobs[0],
            "logps/rejected": logprobs[1],
            "answer_tokens": lengths[0] + lengths[1],
        }
        is_pair = self._by_pair(batch.extras[answers.IS_ANSWER])[0]
        sums = {name: jnp.where(is_pair, x, 0).sum(dtype=jnp.float32) for name, x in values.items()}
        pairs = is_pair.sum(1, dtype=jnp.float32)
        return LossSums(sums.pop("loss"), pairs.sum(), sums).with_auxiliary(forward, pairs)

    def _by_pair(self, x: jax.Array) -> jax.Array:
        """Returns values [B, answers] as [2 or 3, B, pairs]: of the chosen answers first."""
        return jnp.moveaxis(x.reshape(len(x), -1, self.config.answers_in_a_pair), 2, 0)

    def _of_reference(self, params: Tree, batch: Batch, context: StepContext) -> jax.Array:
        if self.reference is None:
            return self._by_pair(batch.extras[_CACHED])
        logprobs = scoring.answer_logprobs(self.reference.output(params, batch, context), batch)
        return self._by_pair(logprobs.sum(2))

    def _dpo(self, log_ratios: jax.Array, lengths: jax.Array) -> dict[str, Any]:
        """Returns each pair's loss and rewards, from its log-ratios to the reference."""
        c = self.config
        chosen, rejected = c.beta * log_ratios
        if c.algorithm == "ipo":
            per_token = log_ratios / jnp.maximum(lengths, 1)
            loss = jnp.square(per_token[0] - per_token[1] - 1 / (2 * c.beta))
        elif c.algorithm == "robust":
            loss = _logistic(chosen - rejected, 1 - c.smoothing, -c.smoothing)
            loss /= 1 - 2 * c.smoothing
        else:
            loss = _logistic(chosen - rejected, 1 - c.smoothing, c.smoothing)
        return {"loss": loss, "rewards/chosen": chosen, "rewards/rejected": rejected}

    def _orpo(self, logprobs: jax.Array, lengths: jax.Array, scale: jax.Array) -> dict[str, Any]:
        """Returns each pair's loss and rewards. `scale` turns its cross entropy into a mean."""
        c, means = self.config, logprobs[:2] / jnp.maximum(lengths[:2], 1)
        capped = jnp.minimum(means, _NEARLY_CERTAIN)
        log_odds = capped - jnp.log(-jnp.expm1(capped))
        nll = -(logprobs[0] + logprobs[2]) * scale
        odds_ratio = _logistic(log_odds[0] - log_odds[1], 1 - c.smoothing, c.smoothing)
        return {
            "loss": nll + c.beta * odds_ratio,
            "nll_loss": nll,
            "rewards/chosen": c.beta * means[0],
            "rewards/rejected": c.beta * means[1],
        }

    def evaluate(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Gives the two main metrics MaxText's names."""
        sums = self(params, batch, context)
        metrics = {f"dpo_{k}" if k.startswith("reward_") else k: x for k, x in sums.metrics.items()}
        return dataclasses.replace(sums, metrics=metrics)

    def losses(self) -> list[Loss]:
        name = {"robust": "Robust DPO"}.get(self.config.algorithm, self.config.algorithm.upper())
        start = ["load_parameters_path", "reference_parameters_path"]
        keys = ["dpo.dpo_*", "dpo.orpo_*", *start * (not self.config.is_orpo)]
        return [
            Loss(f"{name} loss", TRAINING, keys),
            Loss(f"Held-out {name} loss", EVALUATION, keys),
        ]

    def headline(self) -> Headline:
        names = "reward_accuracy", "reward_margin"
        last = {name: f"learning/{name}" for name in names}
        return Headline({}, last, {name: f"eval/avg_dpo_{name}" for name in names})

    def step_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Counts the answers' tokens as total_weights, as MaxText does, and adds TRL's names."""
        return {
            "total_weights": round(metrics["answer_tokens"] * metrics["total_weights"]),
            "rewards/accuracies": metrics["reward_accuracy"],
            "rewards/margins": metrics["reward_margin"],
        }


def _logistic(margin: jax.Array, right: float, wrong: float) -> jax.Array:
    """Returns the logistic loss of the preference and that of its opposite, with these weights."""
    return -right * jax.nn.log_sigmoid(margin) - wrong * jax.nn.log_sigmoid(-margin)
