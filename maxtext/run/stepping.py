"""The step function that the loop calls. It runs any rollouts, and then the compiled step."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import jax

from maxtext.data.batch import Batch
from maxtext.reporting import reporter
from maxtext.run.config import RunConfig, RunContext
from maxtext.run.job import Job
from maxtext.runtime import ahead_of_time
from maxtext.training.state import State, model_params
from maxtext.training.step import Metrics

log = logging.getLogger(__name__)


class Stepper:
    """Runs the training steps. If rows vary in length, it compiles for each length on first use."""

    def __init__(self, config: RunConfig, abstract: State, run: RunContext) -> None:
        self._config, self._abstract, self._run = config, abstract, run
        self._programs: dict[int, jax.stages.Compiled] = {}  # By the length of the rows.
        self._steps, self._after_step = iter(run.steps), run.job.after_step(abstract)

    def compiler(self) -> Callable[[], None]:
        """Returns a function, safe on any thread, that compiles the step if its shape is known."""
        job = self._run.job
        if not (job.loader.has_one_shape or self._config.step_file):
            return lambda: None
        compile_step = _step_compiler(job, self._config, self._abstract)
        return lambda: self._programs.update({job.loader.length: compile_step()})

    def __call__(self, state: State, given: Any) -> tuple[State, Metrics]:
        """Makes the next step, which consumes the state. `given` is what the loader yields."""
        run, step, on_host = self._run, next(self._steps), dict[str, Any]()
        if run.rollouts:
            given, on_host = run.rollouts.batch(model_params(state), given, step)
        length = given.tokens.shape[1]
        if not run.job.loader.has_one_shape:
            on_host[reporter.ROW_LENGTH] = length
        if length not in self._programs:
            on_host[reporter.COMPILING] = on_host.get(reporter.COMPILING, 0) + self._compile(given)
        if seconds := on_host.get(reporter.COMPILING):
            run.reporter.journal.count("compiling", seconds)
        state, metrics = self._programs[length](state, given, run.frozen)
        state, metrics = self._after_step(step, state, metrics)
        return state, metrics | on_host

    def _compile(self, batch: Batch) -> float:
        """Compiles the step for a batch's shape, and returns the seconds that it took."""
        started, length = time.perf_counter(), batch.tokens.shape[1]
        log.info(f"Compiling the step for rows of {length:,} tokens")
        lowered = self._run.job.lower(self._abstract, batch)
        self._programs[length] = lowered.compile(dict(self._config.compiler_options))
        return time.perf_counter() - started


def _step_compiler(
    job: Job, config: RunConfig, abstract: State
) -> Callable[[], jax.stages.Compiled]:
    """Returns a function, for any thread, that compiles the step or returns the stored one."""
    options = config.compiler_options
    step = ahead_of_time.Step(lambda: job.lower(abstract), options, job.mesh, config.keys)
    if config.step_file and (stored := ahead_of_time.load(config.step_file, step)):
        return lambda: stored
    return functools.partial(step.lower().compile, dict(options))
