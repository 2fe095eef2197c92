"""The hooks that any run may have, in their order: reporting, evaluation, profiling and saving."""

import logging

import jax

from maxtext.reporting import expert_load
from maxtext.reporting.background import Background
from maxtext.reporting.cuda_profiler import CudaProfiler
from maxtext.reporting.profiler import Profiler
from maxtext.run import skipped_steps
from maxtext.run.config import ProfileConfig, RunConfig, RunContext
from maxtext.run.evaluating import Evaluating
from maxtext.run.saving import Saving
from maxtext.training.loop import CompletedStep, Hook

log = logging.getLogger(__name__)


def make_hooks(config: RunConfig, run: RunContext) -> list[Hook]:
    """Returns the run's hooks, in the order in which they follow each step."""
    hooks = [_reporting(run), skipped_steps.logging_hook()]
    if run.job.model.config.decoder.mixtures and jax.process_index() == 0:
        hooks.append(_expert_load(config, run))
    saving = config.checkpointing and Saving(config.checkpointing, config.folder, run)
    if saving:
        hooks.append(saving.early_hook())
    hooks += config.job_hooks  # If one of these ends the run, it is still evaluated and saved.
    if config.evaluation:
        hooks.append(Evaluating(config.evaluation, config.compiler_options, run).hook())
    if config.profiling:
        hooks.append(_profiling(config.profiling, f"{config.folder}/tensorboard", run))
    if saving:
        hooks.append(saving.hook())
    return hooks + [make_hook(run) for make_hook in config.hooks]


def _reporting(run: RunContext) -> Hook:
    def hook(done: CompletedStep) -> None:
        run.scoreboard.add_step(done.step, done.metrics["loss"])
        is_last = done.is_last or done.stop_requested
        run.reporter.step(done.step, done.metrics, done.seconds, done.data_seconds, is_last)

    return Hook.on_metrics(hook)


def _expert_load(config: RunConfig, run: RunContext) -> Hook:
    layers = run.job.model.config.decoder.mixtures
    file = Background(expert_load.FILE, lambda: expert_load.LoadFile(config.folder, layers))
    run.cleanup.callback(file.close)

    def hook(done: CompletedStep) -> None:
        if expert_load.TABLE in done.tables:
            file.write(done.step, done.tables)
        if done.step % config.reports.log_period == 0:
            file.flush()

    return Hook.on_metrics(hook)


def _profiling(config: ProfileConfig, folder: str, run: RunContext) -> Hook:
    traced = run.steps[config.skipped :][: config.steps]
    if not traced:  # Not refused: a run that resumes near its end must still finish.
        log.warning("skip_first_n_steps_for_profiler leaves no step to profile")
        return Hook.on_metrics(lambda done: None)
    runtime = config.cuda_runtime
    profiler = CudaProfiler(runtime, traced) if runtime else Profiler(folder, traced)
    run.cleanup.callback(profiler.close)
    profiler.before_step(run.steps.start)
    return Hook(
        lambda done: profiler.before_step(done.step + 1),
        needs_state=lambda step: step + 1 in (traced.start, traced.stop),
    )
