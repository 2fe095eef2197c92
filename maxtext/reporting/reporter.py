"""Writes a run's log lines and metrics, in MaxText's format and under its names."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from maxtext.reporting import expert_load
from maxtext.reporting.background import Background
from maxtext.reporting.data_waits import DataWaits
from maxtext.reporting.journal import Journal

log = logging.getLogger(__name__)
# MaxText reports these for every model, and scripts that read its files expect them. They are 0
# unless the objective or the model gives them.
_USUAL_LOSSES = ("z_loss", "moe_lb_loss", "indexer_loss", "mtp_loss")
# Metrics of the steps whose rows differ in length.
ROW_LENGTH, COMPILING = "perf/row_length", "perf/compile_seconds"


@dataclasses.dataclass(frozen=True)
class Headline:
    """What the log shows of a loss that is no cross entropy, in place of the perplexity.

    Each field maps a label to the name of a metric. One that a step lacks is left out.

    Attributes:
      first: comes straight after the step's number, and stands for the loss on a progress bar.
      last: comes after the loss.
      evaluation: comes after an evaluation's loss.
      evaluates_reward: that loss is only minus a reward, and so is not shown.
    """

    first: Mapping[str, str]
    last: Mapping[str, str]
    evaluation: Mapping[str, str]
    evaluates_reward: bool = False


class Describer(Protocol):
    """What an objective adds to the reports. `training.objectives.base.Objective` documents it."""

    def headline(self) -> Headline | None: ...

    def step_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]: ...

    def eval_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]: ...

    def log_line(self, metrics: Mapping[str, float]) -> str: ...


@dataclasses.dataclass(frozen=True)
class StepSize:
    """The work of one step on one device, padding included."""

    tflops: float
    tokens: float
    devices: int
    peak_tflops: float | None  # Of one device, where it is known.
    length: int = 1  # Of the rows that these figures are for.

    def for_length(self, length: float) -> "StepSize":
        """Returns the work of a step whose rows have another length."""
        share = length / self.length
        return dataclasses.replace(self, tflops=share * self.tflops, tokens=share * self.tokens)


@dataclasses.dataclass
class Reporter:
    """Sends each step and evaluation to the log, the trackers and the journal."""

    trackers: Sequence[Background]
    eval_batch_trackers: Sequence[Background]  # Also get each evaluation batch, by its number.
    journal: Journal
    describer: Describer
    size: StepSize
    steps: int
    flush_period: int
    line_period: int  # Under a progress bar, a line for every step would be noise.
    goodput_seconds: float  # Between two reports of goodput; 0 for none.
    show_progress: Callable[[float, str], None]
    _goodput_at: float = dataclasses.field(default_factory=time.monotonic)
    _data_waits: DataWaits = dataclasses.field(default_factory=DataWaits)

    def step(
        self,
        step: int,
        metrics: Mapping[str, float],
        seconds: float,
        data_seconds: float,
        is_last: bool,
    ) -> None:
        """Reports a training step that took `seconds`, with a wait of `data_seconds` for data."""
        seconds -= metrics.get(COMPILING, 0)
        size = self.size.for_length(metrics.get(ROW_LENGTH, self.size.length))
        headline = self.describer.headline()
        self.journal.made_step(step, seconds, data_seconds)
        self._data_waits.add(step, seconds, data_seconds)
        metrics = {**metrics, **self.describer.step_metrics(metrics)}
        values = _step_values(metrics, seconds, size, has_perplexity=not headline)
        values["perf/data_wait_seconds"] = data_seconds
        self._write(step, values)
        if step % self.flush_period == 0:
            for tracker in self.trackers:
                tracker.flush()
        if step % self.line_period == 0 or is_last:
            _log_step(step, values, headline)
            if line := self.describer.log_line(metrics):
                log.info("%s", line)
            self._data_waits.report()
        if 0 < self.goodput_seconds < time.monotonic() - self._goodput_at:
            self.goodput()
        speed = size.tokens * size.devices / seconds
        label, name = [*(headline.first.items() if headline else ()), ("loss", "learning/loss")][0]
        note = f"step {step + 1}/{self.steps}  {label} {values[name]:.3f}  {speed:,.0f} tokens/s"
        self.show_progress((step + 1) / self.steps, note)

    def evaluation(
        self,
        step: int,
        running: Iterable[tuple[Mapping[str, float], float]],
        is_before_training: bool = False,
    ) -> dict[str, float]:
        """Reports an evaluation as it goes. `running` is as `training.evaluation` yields it.

        One before training counts as after the step before the first, which is usually -1.

        Returns:
          Its metrics. "eval/avg_loss" is NaN if no token counted.
        """
        when = f"before train step {step + 1}" if is_before_training else f"after train step {step}"
        log.info("Starting eval %s", when)
        # Under a progress bar, a line for every batch would bury the results.
        level = logging.INFO if self.line_period == 1 else logging.DEBUG
        headline = self.describer.headline()
        shown = headline.evaluation if headline else {"perplexity": "eval/avg_perplexity"}
        if not (headline and headline.evaluates_reward):
            shown = {"loss": "eval/avg_loss", **shown}
        for index, (totals, seconds) in enumerate(running):
            values = _eval_values(totals, has_perplexity=not headline)
            log.log(
                level,
                f"Completed eval step: {index}, seconds: {seconds:.3f}, "
                + _listed(shown, values, "running {}={:.3f}, ")
                + f"running total_weights={totals['weight']:.1f}",
            )
            for tracker in self.eval_batch_trackers:
                tracker.write(index, values | {"eval/step_time_seconds": seconds})
        balance = f", avg_moe_lb_loss={values['eval/avg_moe_lb_loss']:.3f}"
        log.info(
            f"Completed eval {when}, "
            + _listed(shown, values, "{}={:.3f}, ")
            + f"total_weights={totals['weight']:.1f}"
            + ("" if headline else f", avg_z_loss={values['eval/avg_z_loss']:.3f}")
            + (balance if "moe_lb_loss" in totals else "")
            + _listed({"accuracy": "eval/accuracy"}, values, ", {}={:.4f}")
        )
        self._write(step, values | self.describer.eval_metrics(values))
        return values if totals["weight"] else values | {"eval/avg_loss": math.nan}

    def before_saving(self) -> None:
        """Writes out the metrics so far, as a run that resumes will not report them again."""
        self.journal.write("checkpoint")
        for tracker in self.trackers:
            tracker.catch_up()

    def goodput(self) -> None:
        """Reports the share of the run's time that went to steps, and where the rest went."""
        spent, self._goodput_at = self.journal.time_spent(), time.monotonic()
        total = sum(spent.values())
        others = (f"{name} {x / total:.1%}" for name, x in spent.items() if name != "steps")
        log.info(f"Goodput: {spent['steps'] / total:.1%} of {total:,.0f} s; {', '.join(others)}")
        values = {f"{name}_seconds": seconds for name, seconds in spent.items()}
        values["goodput"] = spent["steps"] / total
        self._write(self.journal.step, _prefixed("goodput", values))

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        for tracker in self.trackers:
            tracker.write(step, values)


def perplexity(loss: float) -> float:
    """Returns exp(loss), capped to fit a float32, which is what TensorBoard keeps."""
    return math.exp(min(loss, 88))


def _step_values(
    metrics: Mapping[str, float], seconds: float, size: StepSize, has_perplexity: bool
) -> dict[str, float]:
    values = dict.fromkeys(_USUAL_LOSSES, 0.0) | dict(metrics)
    if has_perplexity:
        values["perplexity"] = perplexity(values.setdefault("lm_loss", metrics["loss"]))
    perf = {
        "step_time_seconds": seconds,
        "per_device_tflops": size.tflops,
        "per_device_tflops_per_sec": size.tflops / seconds,
        "per_device_tokens": size.tokens,
        "per_device_tokens_per_sec": size.tokens / seconds,
    }
    if size.peak_tflops:
        perf["mfu"] = size.tflops / seconds / size.peak_tflops
    return _prefixed("learning", values) | _prefixed("perf", perf)


def _listed(labels: Mapping[str, str], values: Mapping[str, float], form: str) -> str:
    """Returns each label and its metric's value in this form, for those that have a value."""
    return "".join(form.format(label, values[x]) for label, x in labels.items() if x in values)


def _log_step(step: int, values: Mapping[str, float], headline: Headline | None) -> None:
    usual = {name: f"learning/{name}" for name in ("lm_loss", "perplexity")}
    first, last = (headline.first, headline.last) if headline else ({}, usual)
    log.info(
        f"completed step: {step}{_listed(first, values, ', {}: {:.3f}')}, "
        f"seconds: {values['perf/step_time_seconds']:.3f}, "
        f"TFLOP/s/device: {values['perf/per_device_tflops_per_sec']:.3f}, "
        f"Tokens/s/device: {values['perf/per_device_tokens_per_sec']:.3f}, "
        f"total_weights: {values['learning/total_weights']:.0f}, "
        f"loss: {values['learning/loss']:.3f}{_listed(last, values, ', {}: {:.3f}')}"
        + _of_experts(values)
        + (f", MFU: {values['perf/mfu']:.1%}" if "perf/mfu" in values else "")
    )


def _of_experts(values: Mapping[str, float]) -> str:
    """Returns a mixture's part of the log line. MaxText's has the balance loss alone."""
    if expert_load.BUSIEST not in values:
        return ""
    dropped = values[expert_load.DROPPED]
    return (
        f", moe_lb_loss: {values['learning/moe_lb_loss']:.6f}, "
        f"moe_load_max: {values[expert_load.BUSIEST]:.2f}"
        + (f", moe_dropped: {dropped:.2%}" if dropped else "")
    )


def _eval_values(totals: Mapping[str, float], has_perplexity: bool) -> dict[str, float]:
    sums = dict.fromkeys([*_USUAL_LOSSES, "mtp_acceptance_rate_percent"], 0.0) | dict(totals)
    loss, weight = sums.pop("loss"), sums.pop("weight")
    divisor = weight or 1.0
    values = {
        "avg_loss": loss / divisor,
        **({"avg_perplexity": perplexity(loss / divisor)} if has_perplexity else {}),
        "total_loss": loss,
        "total_weights": weight,
    }
    if "correct" in sums:
        values["accuracy"] = sums.pop("correct") / divisor
    for name, total in sums.items():
        # A metric that only some of the data has comes with its own count.
        if not name.endswith("/count") and (count := sums.get(f"{name}/count", divisor)):
            values |= {name: total, f"avg_{name}": total / count}
    return {f"eval/{name}": value for name, value in values.items()}


def _prefixed(group: str, values: Mapping[str, float]) -> dict[str, float]:
    return {name if "/" in name else f"{group}/{name}": value for name, value in values.items()}
