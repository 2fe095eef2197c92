"""Trains a job, from wherever its run has got to."""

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
    """Trains the job to its last step, with its mesh current. Every process must call it.

    All that can be refused is refused before anything is compiled.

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
        # Other weights at a frozen model's path must not change a resumed run unseen.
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
    # The handlers outlast `cleanup`, so that a second signal cannot cut the last save short.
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
            # Streamed data tells only now where it ends.
            ending = loop.Hook(lambda done: is_out_of_data(done.step), is_out_of_data)
            attached = [ending, *hooks.make_hooks(config, context)]
            stepper = Stepper(config, abstract, context)
            batches = cleanup.enter_context(closing(_batches(loader, config, start, len(steps))))
            with reporter.journal.doing("compiling"), ThreadPoolExecutor(1) as compiler:
                compiling = compiler.submit(stepper.compiler())
                state = _first_state(job, config, start, abstract)  # Made meanwhile.
            compiling.result()
            for hook in attached:
                hook.before_first_step(state)
            with reporter.journal.doing("data"):  # Later waits are part of their steps' times.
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
    saving = config.checkpointing
    if not (saving and saving.base) or (
        start.record and not start.base
    ):  # It began with whole ones.
        return None
    # Only weights that were loaded just now are known to be those of their source.
    base = saving.base if start.params else dataclasses.replace(saving.base, source=None)
    copy = dataclasses.replace(saving.storage, folder=f"{config.folder}/{BASE_COPY}")
    return FrozenBase(base, job.model.weights, start.base, copy)


def _has_stopped_early(config: RunConfig, scoreboard: Scoreboard, start: resume.Start) -> bool:
    """Returns whether early stopping has ended the run at its checkpoint, and says so."""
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
    """Returns the rows that the run has consumed, each counted once."""
    if config.reuses_first_batch:
        rows = max(start.rows, loader.batch_size)
    else:
        rows = start.rows + (step + 1 - start.step) * loader.batch_size
    return int(min(rows, loader.rows.count))


def _keeps_a_step_in_flight(job: Job, config: RunConfig) -> bool:
    """A CPU gains nothing by it: the cores that would log are those that make the step.

    Rollouts, or compiling for another length, would hold up the report of the step before.
    """
    is_launched_at_once = job.loader.has_one_shape and not config.rollouts
    return job.mesh.devices.flat[0].platform != "cpu" and is_launched_at_once


def _first_state(job: Job, config: RunConfig, start: resume.Start, abstract: State) -> State:
    if start.state:
        return start.state
    params = start.params or job.model.initial_params(config.start.seed, job.mesh)
    return job.initial_state(abstract, params)


def _steps_left(job: Job, config: RunConfig, start: resume.Start) -> range:
    """Returns the steps that this start will make, and says why if they fall short."""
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
    """Keeps other jobs out of a local folder. If it was made for that and not used, it goes."""
    with ExitStack() as cleanup:
        if jax.process_index() == 0 and not storage.is_remote(folder):
            is_new = not storage.exists(folder)
            if is_new:
                storage.require_writable(folder, "base_output_directory")
            cleanup.enter_context(storage.exclusive(folder))
            if is_new:
                cleanup.callback(_remove_if_empty, folder)
        cluster.barrier()  # No process looks at the checkpoints before then.
        yield


def _remove_if_empty(folder: str) -> None:
    if not storage.children(folder):
        os.rmdir(folder)
