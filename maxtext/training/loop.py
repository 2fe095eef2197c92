"""The training loop. Logging, evaluation, profiling and saving hang on it as hooks."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence

import jax

from maxtext.data.batch import Batch
from maxtext.errors import RunError
from maxtext.runtime import cluster
from maxtext.training.step import Metrics, State
from maxtext.training.stop_signals import StopSignals


@dataclasses.dataclass(frozen=True)
class Completed:
    step: int
    state: State  # After the step. The next step consumes it.
    metrics: dict[str, float]
    seconds: float
    is_last: bool
    must_save: bool  # A signal has come, or the clock says so.
    stop_requested: bool  # A signal has come.


Hook = Callable[[Completed], None]


def train(
    state: State,
    train_step: Callable[[State, Batch], tuple[State, Metrics]],
    batches: Iterable[Batch],
    steps: range,
    hooks: Sequence[Hook],
    pulse: StopSignals,
) -> tuple[int, int]:
    """Returns the last step that was made, and the signal that ended the run early, or 0."""
    for step, batch in zip(steps, batches, strict=True):
        cluster.heartbeat(f"making step {step}")
        started = time.perf_counter()
        with jax.profiler.StepTraceAnnotation("step", step_num=step):
            state, on_device = train_step(state, batch)
            # Waiting here makes `seconds` the step's own time, and keeps a NaN from every hook.
            metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
        seconds = time.perf_counter() - started
        for name in ("loss", "raw_grad_norm", "param_norm"):
            if not math.isfinite(metrics[name]):
                raise RunError(
                    f"{name} is {metrics[name]} at step {step}. That step was not saved, and "
                    "earlier checkpoints are intact; try a lower learning_rate"
                )
        signal, save_is_due = pulse.after_step(seconds)
        cluster.heartbeat(
            f"logging, evaluating or saving after step {step}, or reading the next batch"
        )
        completed = Completed(
            step,
            state,
            metrics,
            seconds,
            step == steps[-1],
            bool(signal) or save_is_due,
            bool(signal),
        )
        for hook in hooks:
            hook(completed)
        if signal and not completed.is_last:
            return step, signal
    return steps[-1], 0
