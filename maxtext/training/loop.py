"""The training loop. Logging, evaluation, profiling and saving are hooks that it calls.

An accelerator would be idle while the host logs a step and launches the next. So the loop keeps a
step in flight: it launches the next step before it reads this one's metrics. A launch donates the
state's arrays, so the loop does not launch early if a hook or a signal may need the state. A step
is thus always checked for NaN before it is saved.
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
from maxtext.models.weights import Tree
from maxtext.training.state import State, model_params
from maxtext.training.step import Metrics
from maxtext.training.stop_signals import StopSignals

TrainStep = Callable[[State, Batch], tuple[State, Metrics]]


@dataclasses.dataclass(frozen=True)
class CompletedStep:
    """What a hook is told after each step.

    Attributes:
      step: The number of the step, from 0.
      state: The state after the step. It is whole after the last step, with `must_save`, and where
        a hook has asked for it. Otherwise the next step may have consumed it already.
      metrics: The step's scalars: `loss`, `raw_grad_norm`, `param_norm`, `current_learning_rate`,
        and the means of the objective's own metrics.
      tables: The metrics that are not scalars.
      seconds: The time of the step, with `data_seconds` and without the time of any hook.
      data_seconds: How long this process's devices stood idle until the batch came.
      is_last: Whether the run ends after this step.
      must_save: A signal has come, or checkpoint_period_seconds have passed.
      stop_requested: A signal has come, so a hook should start nothing slow.
    """

    step: int
    state: State
    metrics: dict[str, float]
    tables: dict[str, np.ndarray]
    seconds: float
    data_seconds: float
    is_last: bool
    must_save: bool
    stop_requested: bool

    @property
    def params(self) -> Tree:
        """The model's parameters after the step, as nested dicts of sharded arrays.

        The next step overwrites them, so copy any that you keep, as with `jax.device_get`.
        """
        return model_params(self.state)


@dataclasses.dataclass(frozen=True)
class Hook:
    """A function that is called after each training step, in every process.

    Attributes:
      after_step: The function. It is given a `CompletedStep`. It may return True, in every process
        at once, to make this step the run's last.
      needs_state: Says for a step's number whether the function will read the parameters or end the
        run. By default it always may. Where it says False, a GPU or TPU starts the next step
        without waiting for the function. It must give the same answer in every process.
      before_first_step: Is shown the state that the run starts or resumes with.
    """

    after_step: Callable[[CompletedStep], bool | None]
    needs_state: Callable[[int], bool] = lambda step: True
    before_first_step: Callable[[State], None] = lambda state: None

    @classmethod
    def on_metrics(cls, after_step: Callable[[CompletedStep], None]) -> "Hook":
        """Returns a hook that never holds up the next step, as it reads only the metrics."""
        return cls(after_step, needs_state=lambda step: False)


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
    """Runs the steps, and calls the hooks after each.

    `heartbeat` tells the watchdog what the loop is doing. `keep_in_flight` allows launching a step
    before the one before it is reported.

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
    """A step that has been sent to the devices. Times are from `time.perf_counter`."""

    state: State
    result: Future[tuple[dict[str, np.ndarray], float]]  # Its metrics, and when they came.
    batch_asked_at: float
    batch_came_at: float


@dataclasses.dataclass
class _Launcher:
    """Launches steps and times them. A thread records when each ends, even if a hook is running."""

    train_step: TrainStep
    batches: Iterator[Batch]
    heartbeat: Callable[[str], None]
    reader: ThreadPoolExecutor
    _last_ended_at: float = -math.inf

    def launch(self, step: int, state: State) -> _Launched:
        """Takes the next batch and launches the step, which donates the state."""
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
        # Do not count time during which the devices were still busy with the step before.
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
