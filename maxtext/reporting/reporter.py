"""MaxText's log lines and metric names."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from maxtext.reporting.background import Background
from maxtext.reporting.journal import Journal

log = logging.getLogger(__name__)
# MaxText reports these for every model, and scripts that read its files expect them.
_OTHER_MODELS_LOSSES = ("moe_lb_loss", "indexer_loss", "mtp_loss")
_DISTILLATION_LINE = (
    *("total_loss", "hard_loss", "soft_loss", "kl_div_T1"),
    *("student_perplexity", "teacher_perplexity"),
)


@dataclasses.dataclass(frozen=True)
class EvalTotals:
    loss: float
    weight: float
    z_loss: float
    seconds: float  # Of the latest batch.


@dataclasses.dataclass(frozen=True)
class StepSize:
    # Of one step on one device, padding included.
    tflops: float
    tokens: float
    devices: int
    peak_tflops: float | None  # Of one device, where it is known.


@dataclasses.dataclass
class Reporter:
    trackers: Sequence[Background]
    eval_batch_trackers: Sequence[Background]  # Numbered by batch, those would garble a chart.
    journal: Journal
    size: StepSize
    steps: int
    flush_period: int
    line_period: int  # Under a progress bar, a line for every step would be noise.
    goodput_seconds: float  # Between two reports of it; 0 for none.
    show_progress: Callable[[float, str], None]
    _goodput_at: float = dataclasses.field(default_factory=time.monotonic)

    def step(self, step: int, metrics: Mapping[str, float], seconds: float, is_last: bool) -> None:
        self.journal.made_step(step, seconds)
        values = _step_values(metrics, seconds, self.size)
        self._write(step, values)
        for tracker in self.trackers if step % self.flush_period == 0 else ():
            tracker.flush()
        if step % self.line_period == 0 or is_last:
            _log_step(step, values)
        if 0 < self.goodput_seconds < time.monotonic() - self._goodput_at:
            self.goodput()
        speed = self.size.tokens * self.size.devices / seconds
        note = f"step {step + 1}/{self.steps}  loss {metrics['loss']:.3f}  {speed:,.0f} tokens/s"
        self.show_progress((step + 1) / self.steps, note)

    def evaluation(self, step: int, running: Iterable[EvalTotals], of_student: bool) -> None:
        log.info("Starting eval after train step %d", step)
        for index, totals in enumerate(running):
            values = _eval_values(totals)
            log.info(
                f"Completed eval step: {index}, seconds: {totals.seconds:.3f}, "
                f"running loss={values['eval/avg_loss']:.3f}, "
                f"running perplexity={values['eval/avg_perplexity']:.3f}, "
                f"running total_weights={totals.weight:.1f}"
            )
            for tracker in self.eval_batch_trackers:
                tracker.write(index, values | {"eval/step_time_seconds": totals.seconds})
        log.info(
            f"Completed eval after train step {step}, loss={values['eval/avg_loss']:.3f}, "
            f"perplexity={values['eval/avg_perplexity']:.3f}, total_weights={totals.weight:.1f}, "
            f"avg_z_loss={values['eval/avg_z_loss']:.3f}"
        )
        if of_student:
            loss = values["eval/avg_loss"] - values["eval/avg_z_loss"]
            values |= {"eval/hard_loss": loss, "eval/student_perplexity": _perplexity(loss)}
        self._write(step, values)

    def before_saving(self) -> None:
        """A resumed run does not log these steps again."""
        self.journal.write("checkpoint")
        for tracker in self.trackers:
            tracker.catch_up()

    def goodput(self) -> None:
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


def _step_values(metrics: Mapping[str, float], seconds: float, size: StepSize) -> dict[str, float]:
    lm_loss = metrics.get("distill/hard_loss", metrics["loss"])
    values = dict.fromkeys(_OTHER_MODELS_LOSSES, 0.0) | dict(metrics)
    values |= {"lm_loss": lm_loss, "perplexity": _perplexity(lm_loss)}
    for loss, whose in ("hard_loss", "student"), ("teacher_loss", "teacher"):
        if f"distill/{loss}" in values:
            values[f"distill/{whose}_perplexity"] = _perplexity(values[f"distill/{loss}"])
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


def _log_step(step: int, values: Mapping[str, float]) -> None:
    v = {name.partition("/")[2]: value for name, value in values.items()}
    log.info(
        f"completed step: {step}, seconds: {v['step_time_seconds']:.3f}, "
        f"TFLOP/s/device: {v['per_device_tflops_per_sec']:.3f}, "
        f"Tokens/s/device: {v['per_device_tokens_per_sec']:.3f}, "
        f"total_weights: {v['total_weights']:.0f}, loss: {v['loss']:.3f}, "
        f"lm_loss: {v['lm_loss']:.3f}, perplexity: {v['perplexity']:.3f}"
        + (f", MFU: {v['mfu']:.1%}" if "mfu" in v else "")
    )
    if shown := [f"{name}={v[name]:.4g}" for name in _DISTILLATION_LINE if name in v]:
        log.info("Distillation metrics | %s", " ".join(shown))


def _eval_values(totals: EvalTotals) -> dict[str, float]:
    weight = totals.weight or 1.0
    names = (*_OTHER_MODELS_LOSSES, "mtp_acceptance_rate_percent")
    values = {prefix + name: 0.0 for name in names for prefix in ("", "avg_")}
    values |= {
        "avg_loss": totals.loss / weight,
        "avg_perplexity": _perplexity(totals.loss / weight),
        "total_loss": totals.loss,
        "total_weights": totals.weight,
        "z_loss": totals.z_loss,
        "avg_z_loss": totals.z_loss / weight,
    }
    return _prefixed("eval", values)


def _prefixed(group: str, values: Mapping[str, float]) -> dict[str, float]:
    return {name if "/" in name else f"{group}/{name}": value for name, value in values.items()}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 88))  # TensorBoard keeps float32.
