"""Describes each loss that a run reports, so that a report compares only losses of one kind."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

TRAINING, EVALUATION = "learning/loss", "eval/avg_loss"  # The metrics of any objective's loss.


@dataclasses.dataclass(frozen=True)
class Loss:
    """One loss that an objective reports. Each start stores its own in the journal.

    Two runs' losses share a chart and a column if they have the same name, the same values of
    `keys`, and the same vocabulary. Journals keep the name, so it must never change.

    Attributes:
      name: the title of its chart.
      metric: the metric that holds it.
      keys: the config keys that change what it measures, such as DPO's beta. "*" is a wildcard.
      per: what the metric "total_weights" counts, which is usually what the loss is a mean over.
    """

    name: str
    metric: str = TRAINING
    keys: Sequence[str] = ()
    per: str = "token"


def cross_entropy(metric: str, has_z_loss: bool) -> Loss:
    """Returns the next token's cross entropy, in training or in evaluation as its metric says."""
    name = "Evaluation cross entropy" if metric.startswith("eval/") else "Training cross entropy"
    if has_z_loss:
        return Loss(f"{name}, with z-loss", metric, ["z_loss_multiplier"])
    return Loss(name, metric)


def of_next_token(has_z_loss: bool) -> list[Loss]:
    """Returns the losses of pre-training and of supervised fine-tuning."""
    return [cross_entropy(metric, has_z_loss) for metric in ("learning/lm_loss", EVALUATION)]


def of_distillation(has_z_loss: bool, is_scheduled: bool) -> list[Loss]:
    """Returns the losses of distillation. `is_scheduled`: its blend moves over the run's steps."""
    teacher = ["teacher_overrides.load_parameters_path", "offline_data_dir"]
    blend = [*teacher, "distill_*", "z_loss_multiplier", *(["steps"] if is_scheduled else [])]
    return [
        cross_entropy("learning/lm_loss", has_z_loss=False),
        cross_entropy(EVALUATION, has_z_loss),
        Loss("Distillation loss", TRAINING, blend),
        Loss("KL from the teacher", "distill/kl_div_T1", teacher),
    ]


def declared(facts: Mapping[str, Any]) -> list[Loss]:
    """Returns the losses of a journal's "start" event.

    Version 1 has none, but only the two objectives above existed then, and the command says which.
    """
    if facts.get("format_version") != 1:
        return [Loss(**fields) for fields in facts.get("losses", [])]
    config = facts["config"]
    has_z_loss = bool(config.get("z_loss_multiplier"))
    if not facts["command"].startswith("maxtext distill"):
        return of_next_token(has_z_loss)
    ramps = "distill_alpha", "distill_temperature", "distill_beta"
    is_scheduled = any(config.get(f"{key}_end") not in (None, config.get(key)) for key in ramps)
    return of_distillation(has_z_loss, is_scheduled)
