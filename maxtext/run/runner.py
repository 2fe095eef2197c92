"""Trains a job: resumes from its checkpoint if it has one, compiles the step, and runs the loop."""

import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.directory import BASE_COPY
from maxtext.checkpoints.record import Record, Results
from maxtext.data.batch import Batch
from maxtext.data.loader import Loader
from maxtext.errors import Stopped
from maxtext.io import storage
from maxtext.run import evaluating, hooks, outputs, resume
from maxtext.run.config import RunConfig, RunContext
from maxtext.run.frozen_base import FrozenBase
from maxtext.run.job import Job
from maxtext.run.results import Scoreboard
from maxtext.run.stepping import Stepper
from maxtext.run.target import Target
from maxtext.runtime import cluster
from maxtext.training import loop
from maxtext.training.state import State
from maxtext.training.stop_signals import StopSignals

log = logging.getLogger(__name__)


def run(job: Job, config: RunConfig) -> None:
    """Trains the job to its last step. Every process must call it, with the job's mesh current.

    Errors in the input are raised before anything is compiled.

    Raises:
      Stopped: if a signal ended the run early.
    """
    data = job.loader.rows.identity()  # This opens the data, which may take minutes.
    if config.evaluation:
        config.evaluation.loader.rows.identity()
    with _exclusive(config.folder):
        _train(job, config, data)


def _train(job: Job, config: RunConfig, data: dict[str, Any]) -> None:
    loader, abstract = job.loader, job.abstract_state()
    frozen = {name: own.load() for name, own in job.frozen.items()}
    keys = dict(config.keys)
    for name, own in job.frozen.items():
        # Record a checksum, so that a resumed run notices if a frozen model's weights changed.
        keys |= {**own.recorded, f"{name}_checksum": checksum(frozen[name])}
    start = resume.find_start(job, config, abstract, Record(keys, 0, loader.batch_size, data))
    target = Target(config.evaluation.target_loss if config.evaluation else 0)
    if start.record and target.was_reached_in(start.record, start.step - 1):
        return
    scoreboard = _scoreboard(config, start)
    if _has_stopped_early(config, scoreboard, start):
        return
    if not (steps := _steps_left(job, config, start)):
        return
    storage.require_writable(config.folder, "base_output_directory")
    resume.set_aside(config, start.unusable)

    def record(step: int) -> Record:
        rows = _position_after(step, loader, config, start)
        own = Record(keys | target.recorded(), rows, loader.batch_size, data, start.origin)
        results = scoreboard.results.copy()
        return dataclasses.replace(own, results=results, bookmarks=loader.bookmarks(rows))

    def is_out_of_data(step: int) -> bool:
        position = _position_after(step, loader, config, start)
        return not (config.reuses_first_batch or loader.batches_left(position))

    save_seconds = config.checkpointing.period_seconds if config.checkpointing else 0
    signals = StopSignals(save_seconds, config.owns_process)
    # The signal handlers outlast `cleanup`, so a second signal cannot cut the last save short.
    with ExitStack() as handlers, outputs.open_reporter(job, config, steps) as reporter:
        with ExitStack() as cleanup:
            context = RunContext(
                job,
                steps,
                is_resumed=start.record is not None,
                frozen_base=_frozen_base(job, config, start),
                frozen=frozen,
                origin=start.origin,
                record=record,
                target=target,
                scoreboard=scoreboard,
                reporter=reporter,
                cleanup=cleanup,
            )
            if config.rollouts:
                context = dataclasses.replace(context, rollouts=config.rollouts(context))
            # The end of streamed data is not known in advance, so check for it after each step.
            ending = loop.Hook(lambda done: is_out_of_data(done.step), is_out_of_data)
            attached = [ending, *hooks.make_hooks(config, context)]
            stepper = Stepper(config, abstract, context)
            batches = cleanup.enter_context(closing(_batches(loader, config, start, len(steps))))
            with reporter.journal.doing("compiling"), ThreadPoolExecutor(1) as compiler:
                compiling = compiler.submit(stepper.compiler())
                state = _first_state(job, config, start, abstract)  # While the step compiles.
            compiling.result()
            for hook in attached:
                hook.before_first_step(state)
            with reporter.journal.doing("data"):  # Later waits count in the steps' times.
                first_batch = next(batches)
            handlers.enter_context(signals.installed())
            last, signal = loop.train(
                state,
                stepper,
                itertools.chain([first_batch], batches),
                steps,
                attached,
                signals,
                cluster.heartbeat,
                _keeps_a_step_in_flight(job, config),
            )
        if signal:
            fate = "saved; the same command goes on" if config.checkpointing else "not saved"
            raise Stopped(signal, f"step {last} is {fate}")
    if last + 1 < job.step.steps and is_out_of_data(last) and not target.recorded():
        log.warning("The data ran out after step %d; raise num_epoch to go on", last)
    headline = job.objective.headline()
    scoreboard.log_summary(is_minus_reward=bool(headline and headline.evaluates_reward))
    log.info("Finished at step %d. The run is in %s", last, config.folder)


def _scoreboard(config: RunConfig, start: resume.Start) -> Scoreboard:
    saved: Results = start.record.results if start.record else {}
    if not (evaluation := config.evaluation):
        return Scoreboard(saved.copy())
    return Scoreboard.resumed(saved, evaluating.data_digest(evaluation), evaluation.min_delta)


def _frozen_base(job: Job, config: RunConfig, start: resume.Start) -> FrozenBase | None:
    """Returns what keeps LoRA's frozen weights out of checkpoints, or None to save everything."""
    saving = config.checkpointing
    if not (saving and saving.base):
        return None
    if start.record and not start.base:  # The run's earlier checkpoints hold all the weights.
        return None
    # Refer to the source only if the weights were just loaded from it, as it may have changed.
    base = saving.base if start.params else dataclasses.replace(saving.base, source=None)
    copy = dataclasses.replace(saving.storage, folder=f"{config.folder}/{BASE_COPY}")
    return FrozenBase(base, job.model.weights, start.base, copy)


def _has_stopped_early(config: RunConfig, scoreboard: Scoreboard, start: resume.Start) -> bool:
    """Returns whether early stopping had already ended the run at its checkpoint, and logs that."""
    patience = config.evaluation.patience if config.evaluation else 0
    if not scoreboard.is_out_of_patience(patience):
        return False
    log.info(
        f"This run is already finished: by step {start.step - 1} its loss had not improved in "
        f"{scoreboard.evals_without_improvement} evaluations. To go on, set "
        "early_stopping_patience above that, or to 0"
    )
    return True


def _batches(
    loader: Loader, config: RunConfig, start: resume.Start, count: int
) -> Generator[Batch, None, None]:
    if not config.reuses_first_batch:
        return loader.batches(start.rows, count)
    log.info("reuse_example_batch: every step trains on the first batch, and reads no other")
    return loader.first_batch_again(count)


def _position_after(step: int, loader: Loader, config: RunConfig, start: resume.Start) -> int:
    """Returns the position in the data after a step: the number of rows read so far."""
    if config.reuses_first_batch:
        rows = max(start.rows, loader.batch_size)
    else:
        rows = start.rows + (step + 1 - start.step) * loader.batch_size
    return int(min(rows, loader.rows.count))


def _keeps_a_step_in_flight(job: Job, config: RunConfig) -> bool:
    """Returns whether the loop should launch each step before it reports the one before.

    A CPU gains nothing by that, as the same cores do both. With rollouts, or rows of several
    lengths, a launch can take long, and would delay the report.
    """
    is_launched_at_once = job.loader.has_one_shape and not config.rollouts
    return job.mesh.devices.flat[0].platform != "cpu" and is_launched_at_once


def _first_state(job: Job, config: RunConfig, start: resume.Start, abstract: State) -> State:
    if start.state:
        return start.state
    params = start.params or job.model.initial_params(config.start.seed, job.mesh)
    return job.initial_state(abstract, params)


def _steps_left(job: Job, config: RunConfig, start: resume.Start) -> range:
    """Returns the steps that remain, and logs why if there are none or the data ends first."""
    batches = math.inf if config.reuses_first_batch else job.loader.batches_left(start.rows)
    wanted = job.step.steps
    steps = range(start.step, int(min(wanted, start.step + batches)))
    if start.step >= wanted:
        more = f"steps (say, steps={2 * start.step})" if batches else "num_epoch, and any steps,"
        log.info(
            f"This run is already finished: it has made {start.step} of its {wanted} steps. "
            f"Raise {more} to go on, or choose another run_name"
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
def _exclusive(folder: str) -> Iterator[None]:
    """Locks a local run folder against other jobs. A new folder that stays empty is removed."""
    with ExitStack() as cleanup:
        if jax.process_index() == 0 and not storage.is_remote(folder):
            is_new = not storage.exists(folder)
            if is_new:
                storage.require_writable(folder, "base_output_directory")
            cleanup.enter_context(storage.exclusive(folder))
            if is_new:
                cleanup.callback(_remove_if_empty, folder)
        cluster.barrier()  # No process reads the checkpoints until process 0 has the lock.
        yield


def _remove_if_empty(folder: str) -> None:
    if not storage.children(folder):
        os.rmdir(folder)
