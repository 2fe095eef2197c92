"""The training loop. Logging, evaluation, profiling and saving hang on it as hooks."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence

import jax

from maxtext.data.batch import Batch
from maxtext.errors import RunError
from maxtext.training.state import State
from maxtext.training.step import Metrics
from maxtext.training.stop_signals import StopSignals


@dataclasses.dataclass(frozen=True)
class CompletedStep:
    """What a hook is told after each step."""

    step: int
    state: State  # After the step. The next step consumes it.
    metrics: dict[str, float]
    seconds: float
    is_last: bool
    must_save: bool  # A signal has come, or checkpoint_period_seconds have passed.
    stop_requested: bool  # A signal has come, so a hook should start nothing slow.


Hook = Callable[[CompletedStep], None]


def train(
    state: State,
    train_step: Callable[[State, Batch], tuple[State, Metrics]],
    batches: Iterable[Batch],
    steps: range,
    hooks: Sequence[Hook],
    signals: StopSignals,
    heartbeat: Callable[[str], None],
) -> tuple[int, int]:
    """Makes the steps, and calls the hooks after each. `heartbeat` is told what is being done.

    Returns:
      The last step that was made, and the signal that ended the run early, or 0.
    """
    for step, batch in zip(steps, batches, strict=True):
        heartbeat(f"making step {step}")
        started = time.perf_counter()
        with jax.profiler.StepTraceAnnotation("step", step_num=step):
            state, on_device = train_step(state, batch)
            # Waiting here makes `seconds` the step's own time, and keeps a NaN from every hook.
            metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
        seconds = time.perf_counter() - started
        _require_finite(metrics, step)
        signal, save_is_due = signals.after_step(seconds)
        heartbeat(f"logging, evaluating or saving after step {step}, or reading the next batch")
        stop, is_last = bool(signal), step == steps[-1]
        completed = CompletedStep(step, state, metrics, seconds, is_last, stop or save_is_due, stop)
        for hook in hooks:
            hook(completed)
        if stop and not is_last:
            return step, signal
    return steps[-1], 0


def _require_finite(metrics: dict[str, float], step: int) -> None:
    for name in ("loss", "raw_grad_norm", "param_norm"):
        if not math.isfinite(metrics[name]):
            raise RunError(
                f"{name} is {metrics[name]} at step {step}. That step was not saved, and "
                "earlier checkpoints are intact; try a lower learning_rate"
            )
