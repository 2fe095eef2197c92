"""The hooks that any run may have: reporting, evaluation, profiling and saving."""

import functools
import logging
from contextlib import closing
from typing import Any

import jax

from maxtext.data.batch import Batch
from maxtext.models.weights import Tree
from maxtext.reporting.profiler import Profiler
from maxtext.run.config import CheckpointConfig, EvalConfig, ProfileConfig, RunConfig, RunContext
from maxtext.runtime import cluster
from maxtext.training.evaluation import running_totals
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.objectives.base import LossSums, StepContext
from maxtext.training.state import model_params

log = logging.getLogger(__name__)


def make_hooks(config: RunConfig, run: RunContext) -> list[Hook]:
    """Returns the run's hooks, in the order in which they follow each step."""
    hooks = [_reporting(run)]
    if config.evaluation:
        hooks.append(_evaluation(config.evaluation, run))
    if config.profiling:
        hooks.append(_profiling(config.profiling, f"{config.folder}/tensorboard", run))
    if config.checkpointing:
        hooks.append(_saving(config.checkpointing, run))
    return hooks + [make_hook(run) for make_hook in config.hooks]


def _reporting(run: RunContext) -> Hook:
    def hook(done: CompletedStep) -> None:
        is_last = done.is_last or done.stop_requested
        run.reporter.step(done.step, done.metrics, done.seconds, is_last)

    return hook


def _evaluation(config: EvalConfig, run: RunContext) -> Hook:
    job, loader, journal = run.job, config.loader, run.reporter.journal
    count = int(min(loader.batches_left(0), config.max_batches))

    @jax.jit
    def eval_step(params: Tree, frozen: dict[str, Tree], batch: Batch) -> LossSums:
        return job.objective.evaluate(params, batch, StepContext(frozen=frozen))

    @functools.cache
    def compiled() -> Any:
        params = job.model.abstract_params(job.mesh)
        with journal.doing("compiling"):
            return eval_step.lower(params, job.abstract_frozen(), loader.abstract_batch()).compile()

    def hook(done: CompletedStep) -> None:
        since = done.step - config.first_step
        if since < 0 or since % config.interval:
            return
        step = functools.partial(compiled(), model_params(done.state), run.frozen)
        with journal.doing("evaluating"), closing(loader.batches(0, count)) as batches:
            run.reporter.evaluation(done.step, running_totals(step, batches, cluster.heartbeat))

    return hook


def _profiling(config: ProfileConfig, folder: str, run: RunContext) -> Hook:
    traced = run.steps[config.skipped :][: config.steps]
    if not traced:  # Not refused: a run that resumes near its end must still finish.
        log.warning("skip_first_n_steps_for_profiler leaves no step to profile")
        return lambda done: None
    profiler = run.cleanup.enter_context(closing(Profiler(folder, traced)))
    profiler.before_step(run.steps.start)
    return lambda done: profiler.before_step(done.step + 1)


def _saving(config: CheckpointConfig, run: RunContext) -> Hook:
    journal, saver = run.reporter.journal, None

    def hook(done: CompletedStep) -> None:
        nonlocal saver
        if saver:
            saver.check()
        is_periodic = done.step % config.period == 0 and (done.step > 0 or config.on_start)
        if not (is_periodic or done.must_save or (done.is_last and config.on_completion)):
            return
        with journal.doing("saving"):
            run.reporter.before_saving()
            if not saver:  # Orbax is slow to import, so the first step does not wait for it.
                from maxtext.checkpoints.save import Saver

                saver = Saver(config.storage, done.step)
                run.cleanup.callback(journal.doing("saving")(saver.close))
            saver.save(done.step, done.state, run.record(done.step))

    return hook
