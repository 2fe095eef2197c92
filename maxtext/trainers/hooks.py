"""What hangs on the loop."""

import functools
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import jax

from maxtext.checkpoints.record import Record
from maxtext.configs import training
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader, abstract_batch
from maxtext.errors import UserError
from maxtext.reporting.profiler import Profiler
from maxtext.reporting.reporter import Reporter
from maxtext.trainers.generate import Request
from maxtext.trainers.job import Job
from maxtext.training.evaluation import evaluate
from maxtext.training.loop import Completed, Hook
from maxtext.training.objectives import Given, next_token

log = logging.getLogger(__name__)


class Hooks:
    """Making it checks their keys, before the run has written anything."""

    def __init__(self, job: Job, eval_loader: Loader | None, origin: dict[str, Any]) -> None:
        self._job, self._eval_loader, self._request, c = job, eval_loader, None, job.config
        if eval_loader and eval_loader.rows.count == math.inf and c.eval_steps < 0:
            raise UserError("synthetic data never ends, so eval_steps must be positive")
        if c.sample_after_training and not job.inputs.tokenizer:
            log.warning("sample_after_training prints nothing, as there is no tokenizer")
        elif c.sample_after_training:
            self._request = Request(c, job.inputs.tokenizer, origin)

    def attach(
        self, reporter: Reporter, steps: range, record: Callable[[int], Record], cleanup: ExitStack
    ) -> list[Hook]:
        c, hooks = self._job.config, [_reporting(reporter)]
        if self._eval_loader:
            hooks.append(_evaluation(self._job, self._eval_loader, reporter))
        if c.profiler:
            hooks.append(_profiling(c, steps, cleanup))
        if c.enable_checkpointing:
            hooks.append(_saving(c, record, reporter, cleanup))
        if self._request:
            hooks.append(_sampling(self._job, self._request))
        return hooks


def _reporting(reporter: Reporter) -> Hook:
    return lambda done: reporter.step(
        done.step, done.metrics, done.seconds, done.is_last or done.stop_requested
    )


def _evaluation(job: Job, loader: Loader, reporter: Reporter) -> Hook:
    """Every job is judged by its model's own cross entropy."""
    config, journal = job.config, reporter.journal
    count = min(loader.batches_left(0), config.eval_steps if config.eval_steps > 0 else math.inf)
    objective = next_token(job.model, config.z_loss_multiplier)
    eval_step = jax.jit(lambda params, batch: objective(params, batch, Given()))

    @functools.cache
    def compiled() -> Any:
        batch = abstract_batch(loader.rows.pack([], loader.length), loader.batch_size, job.mesh)
        with journal.doing("compiling"):
            return eval_step.lower(job.model.abstract_params(job.mesh), batch).compile()

    def hook(done: Completed) -> None:
        since = done.step - config.eval_start_step
        if since >= 0 and since % config.eval_interval == 0:
            step, params = compiled(), done.state["params"]["params"]
            with journal.doing("evaluating"), closing(loader.batches(0, int(count))) as batches:
                totals = evaluate(step, params, batches)
                reporter.evaluation(done.step, totals, "distill/hard_loss" in done.metrics)

    return hook


def _saving(
    config: Config, record: Callable[[int], Record], reporter: Reporter, cleanup: ExitStack
) -> Hook:
    @functools.cache
    def saver() -> Any:
        from maxtext.checkpoints.save import Saver

        opened = Saver(training.save_config(config))
        cleanup.callback(reporter.journal.doing("saving")(opened.close))
        return opened

    def hook(done: Completed) -> None:
        if saver.cache_info().currsize:
            saver().check()
        periodic = done.step % config.checkpoint_period == 0
        periodic &= done.step > 0 or config.save_checkpoint_on_start
        if periodic or done.must_save or (done.is_last and config.save_checkpoint_on_completion):
            with reporter.journal.doing("saving"):
                reporter.before_saving()
                saver().save(done.step, done.state, record(done.step))

    return hook


def _profiling(config: Config, steps: range, cleanup: ExitStack) -> Hook:
    traced = steps[config.skip_first_n_steps_for_profiler :][: config.profiler_steps]
    if not traced:  # Not refused: a run that resumes near its end must still finish.
        log.warning("skip_first_n_steps_for_profiler leaves no step to profile")
        return lambda done: None
    folder = f"{training.run_folder(config)}/tensorboard"
    profiler = cleanup.enter_context(closing(Profiler(folder, traced)))
    profiler.before_step(steps.start)
    return lambda done: profiler.before_step(done.step + 1)


def _sampling(job: Job, request: Request) -> Hook:
    def hook(done: Completed) -> None:
        if done.is_last and not done.stop_requested:
            log.info("A sample from the model:")
            request.answer(job.model, done.state["params"]["params"])

    return hook
