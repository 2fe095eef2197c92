"""Tracks a run's latest and best losses. Each checkpoint records them, so they survive a resume."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints.record import Results
from maxtext.runtime import cluster

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Scoreboard:
    """Keeps the run's `Results` up to date.

    Attributes:
      results: those of the latest step and evaluation.
      min_delta: an evaluation improves on the earlier ones if its loss is lower by more than this.
    """

    results: Results
    min_delta: float = 0.0

    @classmethod
    def resumed(cls, saved: Results, eval_data: str, min_delta: float) -> "Scoreboard":
        """Returns one that goes on from a checkpoint's results.

        `eval_data` identifies what is evaluated on. Losses on other data cannot be compared with
        the coming ones, and are dropped.
        """
        if saved.get("eval_data") == eval_data:
            return cls(saved.copy(), min_delta)
        if "eval_data" in saved:
            log.warning(
                "The evaluation's data, or what it measures, has changed since the checkpoint, so "
                "the best loss and early stopping start afresh"
            )
        return cls({"eval_data": eval_data}, min_delta)

    def add_step(self, step: int, loss: float) -> None:
        """Notes a training step."""
        self.results |= {"step": step, "loss": loss}

    def add_first_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Notes the evaluation of the weights that the run starts from."""
        if math.isfinite(loss := metrics["eval/avg_loss"]):
            self.results["first_eval_loss"] = loss

    def add_evaluation(self, step: int, metrics: Mapping[str, float], is_periodic: bool) -> None:
        """Notes an evaluation. Every process must call it.

        Only periodic ones count for early stopping, so that a run which is extended stops where a
        longer one would have.
        """
        results, loss = self.results, metrics["eval/avg_loss"]
        if is_periodic:
            if is_lower(loss, results.get("loss_to_beat", math.inf) - self.min_delta):
                results |= {"loss_to_beat": loss, "evals_without_improvement": 0}
            else:
                results["evals_without_improvement"] = self.evals_without_improvement + 1
        if not math.isfinite(loss):
            return
        results |= {"eval_step": step, "eval_loss": loss}
        if "eval/accuracy" in metrics:
            results["eval_accuracy"] = metrics["eval/accuracy"]
        if loss < results.get("best_eval_loss", math.inf):
            results |= {"best_step": step, "best_eval_loss": loss}

    @property
    def evals_without_improvement(self) -> int:
        """The periodic evaluations since the last that improved the loss."""
        return self.results.get("evals_without_improvement", 0)

    def is_out_of_patience(self, patience: int) -> bool:
        """Returns whether early stopping ends the run here. A patience of 0 never does."""
        return 0 < patience <= self.evals_without_improvement

    def log_summary(self, is_minus_reward: bool = False) -> None:
        """Logs how the evaluated loss, or the reward that it stands for, has moved over the run."""
        results: Mapping[str, Any] = self.results
        if "eval_loss" not in results:
            return
        first, best = results.get("first_eval_loss"), results["best_eval_loss"]
        name, sign = ("reward", -1) if is_minus_reward else ("loss", 1)
        losses = [f"{sign * first + 0:.4f} before training"] if first is not None else []
        if results["best_step"] != results["eval_step"]:
            losses.append(f"{sign * best + 0:.4f} at its best, after step {results['best_step']}")
        losses.append(f"{sign * results['eval_loss'] + 0:.4f} after step {results['eval_step']}")
        log.info("Held-out %s: %s", name, "; ".join(losses))
        if first is not None and first <= best:
            log.warning(
                "No evaluation beat the weights that the run started from; try another "
                "learning_rate"
            )


def is_lower(loss: float, limit: float) -> bool:
    """Returns whether a loss is below a limit. All processes call it, and process 0 decides."""
    return bool(cluster.gather(loss < limit)[0, 0])
