"""What hangs on the loop. Each function here makes one hook, and registers its clean-up."""

import functools
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import jax

from maxtext import storage
from maxtext.checkpoints.record import Record
from maxtext.configs import training
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.errors import UserError
from maxtext.models.model import Model
from maxtext.reporting import trackers
from maxtext.reporting.profiler import Profiler
from maxtext.reporting.reporter import Reporter
from maxtext.trainers.generate import Request
from maxtext.training.evaluation import evaluate
from maxtext.training.loop import Completed, Hook
from maxtext.training.objectives import Objective

log = logging.getLogger(__name__)


def open_trackers(config: Config, parameters: int) -> list[trackers.Tracker]:
    if jax.process_index() > 0:
        return []
    name, opened = training.run_name(config), list[trackers.Tracker]()
    if config.metrics_file:
        path = storage.absolute(config.metrics_file)
        storage.require_writable(os.path.dirname(path), "metrics_file")
        if storage.is_folder(path):
            raise UserError(f"metrics_file={path} is a folder; name a file")
        opened.append(trackers.JsonLines(path, name))
    if config.enable_tensorboard:
        folder = f"{training.run_folder(config)}/tensorboard/{name}"
        storage.require_writable(folder, "base_output_directory")
        texts = config.public() | {
            "num_model_parameters": parameters,
            "libtpu_init_args": os.environ.get("LIBTPU_INIT_ARGS", ""),
        }
        opened.append(trackers.TensorBoard(folder, {tag: str(v) for tag, v in texts.items()}))
    return opened


def reporting(reporter: Reporter, cleanup: ExitStack) -> Hook:
    cleanup.callback(reporter.flush)
    return lambda done: reporter.step(
        done.step, done.metrics, done.seconds, done.is_last or done.is_hurried
    )


def evaluation(config: Config, objective: Objective, loader: Loader, reporter: Reporter) -> Hook:
    eval_step = jax.jit(lambda params, batch: objective(params["params"], batch, None))
    count = min(
        loader.batches_left(0), config.eval_steps if config.eval_steps > 0 else float("inf")
    )
    if count == float("inf"):
        raise UserError("synthetic data never ends, so eval_steps must be positive")

    def hook(done: Completed) -> None:
        since = done.step - config.eval_start_step
        if since >= 0 and since % config.eval_interval == 0:
            with closing(loader.batches(0, int(count))) as batches:
                reporter.evaluation(done.step, evaluate(eval_step, done.state["params"], batches))

    return hook


def saving(
    config: Config, record: Callable[[int], Record], reporter: Reporter, cleanup: ExitStack
) -> Hook:
    @functools.cache
    def saver() -> Any:
        from maxtext.checkpoints.save import Saver

        return cleanup.enter_context(closing(Saver(training.save_config(config))))

    def hook(done: Completed) -> None:
        if saver.cache_info().currsize:
            saver().check()
        periodic = done.step % config.checkpoint_period == 0
        periodic &= done.step > 0 or config.save_checkpoint_on_start
        if periodic or done.must_save or (done.is_last and config.save_checkpoint_on_completion):
            reporter.flush()  # A resumed run does not log these steps again.
            saver().save(done.step, done.state, record(done.step))

    return hook


def profiling(config: Config, steps: range, cleanup: ExitStack) -> Hook:
    traced = steps[config.skip_first_n_steps_for_profiler :][: config.profiler_steps]
    if not traced:  # Not refused: a run that resumes near its end must still finish.
        log.warning("skip_first_n_steps_for_profiler leaves no step to profile")
        return lambda done: None
    folder = f"{training.run_folder(config)}/tensorboard"
    profiler = cleanup.enter_context(closing(Profiler(folder, traced)))
    profiler.before_step(steps.start)
    return lambda done: profiler.before_step(done.step + 1)


def sampling(request: Request, model: Model) -> Hook:
    def hook(done: Completed) -> None:
        if done.is_last and not done.is_hurried:
            log.info("A sample from the model:")
            request.answer(model, done.state["params"]["params"])

    return hook
