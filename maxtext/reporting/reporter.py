"""MaxText's log lines and metric names."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from maxtext.reporting.trackers import JsonLines, Tracker

log = logging.getLogger(__name__)
# MaxText reports these for every model, and scripts that read its files expect them.
_OTHER_MODELS_LOSSES = ("moe_lb_loss", "indexer_loss", "mtp_loss")


@dataclasses.dataclass(frozen=True)
class EvalTotals:
    loss: float
    weight: float
    z_loss: float
    seconds: float  # Of the latest batch.


@dataclasses.dataclass(frozen=True)
class Reporter:
    trackers: Sequence[Tracker]
    steps: int
    flush_period: int
    # Of one step on one device, padding included.
    tflops: float
    tokens: float
    devices: int
    peak_tflops: float | None  # Of one device, where it is known.
    show_progress: Callable[[float, str], None]
    line_period: int  # Under a progress bar, a line for every step would be noise.

    def step(self, step: int, metrics: Mapping[str, float], seconds: float, is_last: bool) -> None:
        loss = metrics["loss"]
        learning = dict.fromkeys(_OTHER_MODELS_LOSSES, 0.0) | dict(metrics)
        learning |= {"lm_loss": loss, "perplexity": _perplexity(loss)}
        perf = {
            "step_time_seconds": seconds,
            "per_device_tflops": self.tflops,
            "per_device_tflops_per_sec": self.tflops / seconds,
            "per_device_tokens": self.tokens,
            "per_device_tokens_per_sec": self.tokens / seconds,
        }
        if self.peak_tflops:
            perf["mfu"] = self.tflops / seconds / self.peak_tflops
        values = _prefixed("learning", learning) | _prefixed("perf", perf)
        for tracker in self.trackers:
            tracker.write(step, values)
        if step % self.flush_period == 0:
            self.flush()
        if step % self.line_period == 0 or is_last:
            log.info(
                f"completed step: {step}, seconds: {seconds:.3f}, "
                f"TFLOP/s/device: {self.tflops / seconds:.3f}, "
                f"Tokens/s/device: {self.tokens / seconds:.3f}, "
                f"total_weights: {metrics['total_weights']:.0f}, loss: {loss:.3f}, "
                f"lm_loss: {loss:.3f}, perplexity: {_perplexity(loss):.3f}"
                + (f", MFU: {perf['mfu']:.1%}" if self.peak_tflops else "")
            )
        speed = self.tokens * self.devices / seconds
        note = f"step {step + 1}/{self.steps}  loss {loss:.3f}  {speed:,.0f} tokens/s"
        self.show_progress((step + 1) / self.steps, note)

    def evaluation(self, step: int, running: Iterable[EvalTotals]) -> None:
        log.info("Starting eval after train step %d", step)
        for index, totals in enumerate(running):
            values = _eval_values(totals)
            log.info(
                f"Completed eval step: {index}, seconds: {totals.seconds:.3f}, "
                f"running loss={values['eval/avg_loss']:.3f}, "
                f"running perplexity={values['eval/avg_perplexity']:.3f}, "
                f"running total_weights={totals.weight:.1f}"
            )
            for tracker in self.trackers:  # Numbered by batch, these would garble a chart.
                if isinstance(tracker, JsonLines):
                    tracker.write(index, values | {"eval/step_time_seconds": totals.seconds})
        log.info(
            f"Completed eval after train step {step}, loss={values['eval/avg_loss']:.3f}, "
            f"perplexity={values['eval/avg_perplexity']:.3f}, total_weights={totals.weight:.1f}, "
            f"avg_z_loss={values['eval/avg_z_loss']:.3f}"
        )
        for tracker in self.trackers:
            tracker.write(step, values)

    def flush(self) -> None:
        for tracker in self.trackers:
            tracker.flush()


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
    return {f"{group}/{name}": value for name, value in values.items()}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 88))  # TensorBoard keeps float32.
