"""Trains a job, from wherever its run has got to."""

import functools
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import jax

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.record import Record
from maxtext.configs import data, training
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.errors import Stopped, UserError
from maxtext.io import storage
from maxtext.runtime import cluster
from maxtext.trainers import devices, hooks, outputs, pretrained
from maxtext.trainers.job import Job, MakeJob
from maxtext.trainers.start import Start, find_start, set_aside
from maxtext.training import loop
from maxtext.training.step import State, initial_state
from maxtext.training.stop_signals import StopSignals

log = logging.getLogger(__name__)


def run(config: Config, make_job: MakeJob) -> None:
    # What is simply missing is said before any device is touched or any other host awaited.
    if not config.offline_data_dir:
        data.require_named(config, "train")
    training.run_name(config)
    with devices.on_mesh(config) as mesh:
        train(make_job(config, mesh))


def train(job: Job) -> None:
    """All that can be refused is refused before anything is compiled."""
    config = job.config
    devices.check_sharding(config, job.model.abstract_params(job.mesh), job.mesh)
    loader, eval_loader = job.inputs.loader("train", job.mesh), None
    if config.eval_interval > 0:
        eval_loader = job.inputs.loader("eval", job.mesh)
    elif config.eval_files:
        log.warning("eval_files is not read, as eval_interval is not positive")
    with _holding(training.run_folder(config)):
        _train(job.with_steps(total_steps(config, loader)), loader, eval_loader)


def total_steps(config: Config, loader: Loader) -> int:
    if (count := training.total_steps(config)) > 0:
        return count
    if loader.batches_left(0) >= 2**31:
        raise UserError("steps=-1 follows the data, which has no end here; set steps")
    log.info("num_epoch=%d takes %d steps", config.num_epoch, loader.batches_left(0))
    return int(loader.batches_left(0))


def _train(job: Job, loader: Loader, eval_loader: Loader | None) -> None:
    config, abstract, folder = job.config, job.abstract_state(), training.run_folder(job.config)
    frozen = job.teacher.load(job.mesh) if job.teacher else None
    # Other weights at the teacher's path must not change a resumed run unseen.
    keys = training.recorded(config) | ({"teacher_checksum": checksum(frozen)} if frozen else {})
    fresh = Record(keys, 0, loader.batch_size, job.inputs.identity(loader.rows))
    load = functools.partial(pretrained.load_parameters, config, job.model, job.mesh)
    start = find_start(config, abstract, fresh, load)
    if not (steps := _steps_left(config, start, loader)):
        return
    storage.require_writable(folder, "base_output_directory")
    set_aside(config, start.unusable)

    def record(step: int) -> Record:
        rows = min(start.rows + (step + 1 - start.step) * loader.batch_size, loader.rows.count)
        return Record(keys, int(rows), loader.batch_size, fresh.data, start.origin)

    checked = hooks.Hooks(job, eval_loader, start.origin)
    pulse = StopSignals(config.checkpoint_period_seconds)
    with ExitStack() as listening, outputs.reporter(job, steps) as reporter:
        with ExitStack() as cleanup:
            attached = checked.attach(reporter, steps, record, cleanup)
            batches = cleanup.enter_context(closing(loader.batches(start.rows, len(steps))))
            with reporter.journal.doing("compiling"), ThreadPoolExecutor(1) as compiler:
                compiling = compiler.submit(job.lower(abstract).compile)
                state = start.state or _initial_state(job, start, abstract)  # Made meanwhile.
            step = compiling.result()
            listening.enter_context(pulse.hearing_signals())  # Until the last save is written.
            last, signal = loop.train(
                state,
                lambda state, batch: step(state, batch, frozen),
                reporter.journal.awaited(batches),
                steps,
                attached,
                pulse,
            )
        if signal:
            fate = "saved; the same command goes on" if config.enable_checkpointing else "not saved"
            raise Stopped(signal, f"step {last} is {fate}")
    if steps.stop < config.steps:
        log.warning("The data ran out after step %d; raise num_epoch to go on", steps[-1])
    log.info("Finished at step %d. The run is in %s", steps[-1], folder)


def _initial_state(job: Job, start: Start, abstract: State) -> State:
    params = start.params or job.model.initial_params(job.config.init_weights_seed, job.mesh)
    return initial_state(abstract, params)


def _steps_left(config: Config, start: Start, loader: Loader) -> range:
    wanted = config.steps
    steps = range(start.step, int(min(wanted, start.step + loader.batches_left(start.rows))))
    if start.step >= wanted:
        log.info(
            f"This run is already finished: it has made {start.step} of its {wanted} steps. "
            f"Raise steps (say, steps={2 * start.step}) to go on, or choose another run_name"
        )
    elif not steps:
        log.warning("The data ran out after step %d; raise num_epoch to go on", start.step - 1)
    elif steps.stop < wanted:
        log.warning(
            f"The data will run out after step {steps[-1]}, short of steps={wanted}; "
            "the run will end there, unless you raise num_epoch"
        )
    return steps


@contextmanager
def _holding(folder: str) -> Iterator[None]:
    """Process 0 keeps other jobs out. A folder that was made for that, and not used, is removed."""
    with ExitStack() as cleanup:
        if jax.process_index() == 0 and not storage.is_remote(folder):
            is_new = not storage.exists(folder)
            if is_new:
                storage.require_writable(folder, "base_output_directory")
            cleanup.enter_context(storage.exclusive(folder))
            if is_new:
                cleanup.callback(lambda: None if storage.children(folder) else os.rmdir(folder))
        cluster.barrier()  # No process looks at the checkpoints before then.
        yield
