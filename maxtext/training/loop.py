"""The training loop. Logging, evaluation, profiling and saving hang on it as hooks.

An accelerator would stand idle while the host logs a step and launches the next. So the loop keeps
a step in flight: it launches the next before it reads this one's metrics. That consumes this step's
state, so it is never done where the state may be needed. A save thus always follows the check of
its own step, and no NaN reaches it.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from maxtext.data.batch import Batch
from maxtext.errors import RunError
from maxtext.training.state import State
from maxtext.training.step import Metrics
from maxtext.training.stop_signals import StopSignals

TrainStep = Callable[[State, Batch], tuple[State, Metrics]]


@dataclasses.dataclass(frozen=True)
class CompletedStep:
    """What a hook is told after each step."""

    step: int
    # After the step. It is whole after the last step, with `must_save`, and where a hook has asked
    # for it. Otherwise the next step may have consumed it already.
    state: State
    metrics: dict[str, float]
    tables: dict[str, np.ndarray]  # The metrics that are not scalars.
    seconds: float  # With `data_seconds`, and without the time of any hook.
    data_seconds: float  # For which this process's devices stood idle until the batch came.
    is_last: bool
    must_save: bool  # A signal has come, or checkpoint_period_seconds have passed.
    stop_requested: bool  # A signal has come, so a hook should start nothing slow.


@dataclasses.dataclass(frozen=True)
class Hook:
    """Something that is done after each step.

    Attributes:
      after_step: does it. It may return True, in every process at once and after a step whose state
        it asked for, to end the run. The hooks after it are then told that the step is the last.
      needs_state: whether it needs the state, or idle devices, after this step. It must give the
        same answer in every process.
      before_first_step: is shown the state that a start begins with. The loop's caller calls it.
    """

    after_step: Callable[[CompletedStep], bool | None]
    needs_state: Callable[[int], bool] = lambda step: False
    before_first_step: Callable[[State], None] = lambda state: None


def train(
    state: State,
    train_step: TrainStep,
    batches: Iterator[Batch],
    steps: range,
    hooks: Sequence[Hook],
    signals: StopSignals,
    heartbeat: Callable[[str], None],
    keep_in_flight: bool,
) -> tuple[int, int]:
    """Makes the steps, and calls the hooks after each. `heartbeat` is told what is being done.

    Returns:
      The last step that was made, and the signal that ended the run early, or 0.
    """
    with ThreadPoolExecutor(1, "metrics") as reader:
        launcher, ahead = _Launcher(train_step, batches, heartbeat, reader), None
        for step in steps:
            current, ahead = ahead or launcher.launch(step, state), None
            state, is_last, failure = current.state, step == steps[-1], None
            is_needed = is_last or signals.may_act() or any(x.needs_state(step) for x in hooks)
            if keep_in_flight and not is_needed:
                try:
                    ahead = launcher.launch(step + 1, state)
                except Exception as error:  # This step is still reported, and can still be saved.
                    failure = error
            results, seconds, data_seconds = launcher.finish(current)
            metrics = {name: float(x) for name, x in results.items() if not np.ndim(x)}
            tables = {name: x for name, x in results.items() if np.ndim(x)}
            _require_finite(metrics, step)
            signal, save_is_due = signals.after_step(seconds, has_state=ahead is None)
            heartbeat(f"logging, evaluating or saving after step {step}")
            stop, must_save = bool(signal), bool(signal) or save_is_due
            completed = CompletedStep(
                step, state, metrics, tables, seconds, data_seconds, is_last, must_save, stop
            )
            for hook in hooks:
                if hook.after_step(completed):
                    completed = dataclasses.replace(completed, is_last=True)
            if completed.is_last:
                break
            if stop:
                return step, signal
            if failure:
                raise failure
    return step, 0


@dataclasses.dataclass(frozen=True)
class _Launched:
    """A step that the devices have been given. Times are those of `time.perf_counter`."""

    state: State
    result: Future[tuple[dict[str, np.ndarray], float]]  # Its metrics, and when they came.
    batch_asked_at: float
    batch_came_at: float


@dataclasses.dataclass
class _Launcher:
    """Launches steps, and times them. A thread notes when each ends, whatever the loop is at."""

    train_step: TrainStep
    batches: Iterator[Batch]
    heartbeat: Callable[[str], None]
    reader: ThreadPoolExecutor
    _last_ended_at: float = -math.inf

    def launch(self, step: int, state: State) -> _Launched:
        """Takes the next batch and launches the step, which consumes the state."""
        self.heartbeat(f"reading the batch of step {step}")
        asked_at = time.perf_counter()
        batch = next(self.batches)
        came_at = time.perf_counter()
        self.heartbeat(f"making step {step}")
        with jax.profiler.StepTraceAnnotation("step", step_num=step):
            state, metrics = self.train_step(state, batch)
        return _Launched(state, self.reader.submit(_read, metrics), asked_at, came_at)

    def finish(self, launched: _Launched) -> tuple[dict[str, np.ndarray], float, float]:
        """Waits for the oldest step. Returns its metrics, its seconds and its wait for data."""
        metrics, ended_at = launched.result.result()
        # While the step before was still running, nothing was lost by waiting.
        began_at = max(launched.batch_asked_at, self._last_ended_at)
        self._last_ended_at = ended_at
        return metrics, ended_at - began_at, max(0.0, launched.batch_came_at - began_at)


def _read(metrics: Metrics) -> tuple[dict[str, np.ndarray], float]:
    return jax.device_get(metrics), time.perf_counter()


def _require_finite(metrics: dict[str, float], step: int) -> None:
    for name in ("loss", "raw_grad_norm", "param_norm"):
        if not math.isfinite(metrics[name]):
            raise RunError(
                f"{name} is {metrics[name]} at step {step}. That step was not saved, and "
                "earlier checkpoints are intact; try a lower learning_rate"
            )
