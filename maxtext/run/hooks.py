"""The hooks that any run may have: reporting, evaluation, profiling and saving."""

import functools
import logging
from contextlib import closing
from typing import TYPE_CHECKING, Any

import jax

from maxtext.data.batch import Batch
from maxtext.errors import UserError
from maxtext.models.weights import Tree
from maxtext.reporting import expert_load
from maxtext.reporting.background import Background
from maxtext.reporting.cuda_profiler import CudaProfiler
from maxtext.reporting.profiler import Profiler
from maxtext.run import skipped_steps
from maxtext.run.config import CheckpointConfig, EvalConfig, ProfileConfig, RunConfig, RunContext
from maxtext.runtime import cluster
from maxtext.runtime.compiler_options import Options
from maxtext.training.evaluation import running_totals
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.objectives.base import LossSums, StepContext
from maxtext.training.state import model_params

if TYPE_CHECKING:
    from maxtext.checkpoints.save import Saver

log = logging.getLogger(__name__)


def make_hooks(config: RunConfig, run: RunContext) -> list[Hook]:
    """Returns the run's hooks, in the order in which they follow each step."""
    hooks = [_reporting(run), skipped_steps.logging_hook()]
    if run.job.model.config.decoder.mixtures and jax.process_index() == 0:
        hooks.append(_expert_load(config, run))
    if config.evaluation:
        hooks.append(_evaluation(config.evaluation, config.compiler_options, run))
    if config.profiling:
        hooks.append(_profiling(config.profiling, f"{config.folder}/tensorboard", run))
    if config.checkpointing:
        saving = _Saving(config.checkpointing, run)
        hooks.append(Hook(saving.after_step, saving.is_periodic))
    return hooks + [make_hook(run) for make_hook in config.hooks]


def _reporting(run: RunContext) -> Hook:
    def hook(done: CompletedStep) -> None:
        is_last = done.is_last or done.stop_requested
        run.reporter.step(done.step, done.metrics, done.seconds, done.data_seconds, is_last)

    return Hook(hook)


def _expert_load(config: RunConfig, run: RunContext) -> Hook:
    layers = run.job.model.config.decoder.mixtures
    file = Background(expert_load.FILE, lambda: expert_load.LoadFile(config.folder, layers))
    run.cleanup.callback(file.close)

    def hook(done: CompletedStep) -> None:
        if expert_load.TABLE in done.tables:
            file.write(done.step, done.tables)
        if done.step % config.reports.log_period == 0:
            file.flush()

    return Hook(hook)


def _evaluation(config: EvalConfig, options: Options, run: RunContext) -> Hook:
    job, loader, journal = run.job, config.loader, run.reporter.journal
    count = int(min(loader.batches_left(0), config.max_batches))

    @jax.jit
    def eval_step(params: Tree, frozen: dict[str, Tree], batch: Batch) -> LossSums:
        return job.objective.evaluate(params, batch, StepContext(frozen=frozen))

    @functools.cache
    def compiled() -> Any:
        params = job.model.abstract_params(job.mesh)
        with journal.doing("compiling"):
            lowered = eval_step.lower(params, job.abstract_frozen(), loader.abstract_batch())
            return lowered.compile(dict(options))

    def is_due(step: int) -> bool:
        return step >= config.first_step and (step - config.first_step) % config.interval == 0

    def hook(done: CompletedStep) -> bool:
        if not is_due(done.step):
            return False
        step = functools.partial(compiled(), model_params(done.state), run.frozen)
        with journal.doing("evaluating"), closing(loader.batches(0, count)) as batches:
            totals = running_totals(step, batches, cluster.heartbeat)
            return run.target.is_reached_by(run.reporter.evaluation(done.step, totals))

    return Hook(hook, is_due)


def _profiling(config: ProfileConfig, folder: str, run: RunContext) -> Hook:
    traced = run.steps[config.skipped :][: config.steps]
    if not traced:  # Not refused: a run that resumes near its end must still finish.
        log.warning("skip_first_n_steps_for_profiler leaves no step to profile")
        return Hook(lambda done: None)
    runtime = config.cuda_runtime
    profiler = CudaProfiler(runtime, traced) if runtime else Profiler(folder, traced)
    run.cleanup.callback(profiler.close)
    profiler.before_step(run.steps.start)
    return Hook(
        lambda done: profiler.before_step(done.step + 1),
        needs_state=lambda step: step + 1 in (traced.start, traced.stop),
    )


class _Saving:
    """Saves when a save is due. It also saves the last step if the next batch cannot be read."""

    def __init__(self, config: CheckpointConfig, run: RunContext) -> None:
        self._config, self._run = config, run
        self._saver: Saver | None = None
        self._unsaved: CompletedStep | None = None
        run.cleanup.push(self._close)

    def is_periodic(self, step: int) -> bool:
        """Returns whether checkpoint_period asks for a save after this step."""
        return step % self._config.period == 0 and (step > 0 or self._config.on_start)

    def after_step(self, done: CompletedStep) -> None:
        """Saves the step if that is due, and raises if a background save has failed."""
        self._unsaved = None
        if self._saver:
            self._saver.check()
        is_final = done.is_last and self._config.on_completion
        if self.is_periodic(done.step) or done.must_save or is_final:
            self._save(done)
        else:
            self._unsaved = done

    def _save(self, done: CompletedStep) -> None:
        reporter = self._run.reporter
        with reporter.journal.doing("saving"):
            reporter.before_saving()
            if not self._saver:  # Orbax is slow to import, so the first step does not wait for it.
                from maxtext.checkpoints.save import Saver

                self._saver = Saver(self._config.storage, done.step, done.state)
            self._saver.save(done.step, done.state, self._run.record(done.step))

    def _close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Only alone: the other processes would be waiting in the next step, and not in a save.
        is_bad_input = isinstance(error, UserError | OSError) and jax.process_count() == 1
        if is_bad_input and self._unsaved and not _is_consumed(self._unsaved):
            self._save(self._unsaved)
        if self._saver:
            with self._run.reporter.journal.doing("saving"):
                self._saver.close()


def _is_consumed(done: CompletedStep) -> bool:
    """Returns whether a later step has taken over the arrays of this one's state."""
    return any(leaf.is_deleted() for leaf in jax.tree.leaves(done.state))
