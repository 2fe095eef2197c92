"""The hook that saves a run's checkpoints, and the weights with its lowest evaluated loss."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.directory import BEST, CheckpointDirectory
from maxtext.checkpoints.record import Results
from maxtext.errors import SharedError, UserError
from maxtext.run import stale_checkpoints
from maxtext.run.config import CheckpointConfig, RunContext
from maxtext.run.results import is_lower
from maxtext.training.loop import CompletedStep, Hook

if TYPE_CHECKING:
    from maxtext.checkpoints.save import Saver

log = logging.getLogger(__name__)


class Saving:
    """Saves when a save is due. It also saves the last step if the next batch cannot be read.

    The best weights lie in a folder of their own, which the pruning of checkpoints never sees.
    """

    def __init__(self, config: CheckpointConfig, folder: str, run: RunContext) -> None:
        """`folder` is the run's. Every process must call it."""
        self._config, self._run = config, run
        self._best = dataclasses.replace(config.storage, folder=f"{folder}/{BEST}", keep=1)
        self._savers: dict[str, Saver] = {}  # By folder.
        self._unsaved: CompletedStep | None = None
        self._best_loss = self._take_over_best() if config.keeps_best else -math.inf
        run.cleanup.push(self._close)

    def hook(self) -> Hook:
        """Returns it as a hook. It must follow the evaluation's."""
        return Hook(self._after_step, self._is_periodic)

    def early_hook(self) -> Hook:
        """Returns a hook to precede the evaluation's, so that a step is saved if that fails."""
        return Hook.on_metrics(lambda done: setattr(self, "_unsaved", done))

    def _is_periodic(self, step: int) -> bool:
        return step % self._config.period == 0 and (step > 0 or self._config.on_start)

    def _after_step(self, done: CompletedStep) -> None:
        """Saves the step if that is due, and raises if a background save has failed."""
        self._unsaved = None
        for saver in self._savers.values():
            saver.check()
        results = self._run.scoreboard.results
        is_evaluated = results.get("eval_step") == done.step
        if is_evaluated and is_lower(results["eval_loss"], self._best_loss):
            self._best_loss = results["eval_loss"]
            weights = {"step": done.state["step"], "params": done.state["params"]}
            self._write(self._best, done.step, weights)
        is_final = done.is_last and self._config.on_completion
        if self._is_periodic(done.step) or done.must_save or is_final:
            self._save(done)
        else:
            self._unsaved = done

    def _save(self, done: CompletedStep) -> None:
        with self._run.reporter.journal.doing("saving"):
            self._run.reporter.before_saving()
            if self._run.rollouts:
                self._run.rollouts.before_saving(done.step)
        self._write(self._config.storage, done.step, done.state)

    def _write(self, where: SaveConfig, step: int, state: Mapping[str, Any]) -> None:
        with self._run.reporter.journal.doing("saving"):
            # One at a time, so a checkpoint never outlives the best weights that came before it.
            for saver in self._savers.values():
                saver.wait()
            record = self._run.record(step)
            if self._run.frozen_base:
                state, record = self._run.frozen_base.split(state, record)
            if where.folder not in self._savers:
                # Orbax is slow to import, so the first step does not wait for it.
                from maxtext.checkpoints.save import Saver

                self._savers[where.folder] = Saver(where, step, state)
            self._savers[where.folder].save(step, state, record)

    def _take_over_best(self) -> float:
        """Returns the loss of the best weights that an earlier start has left; infinity for none.

        They may be from a later step than the checkpoint that the run resumes from. Any whose loss
        cannot be compared with the coming ones are set aside.
        """
        directory, results = CheckpointDirectory(self._best.folder), self._run.scoreboard.results
        steps, saved = directory.steps(), directory.newest()
        kept: Results = saved.record.results if saved and self._run.is_resumed else {}
        if kept.get("eval_data") != results.get("eval_data"):
            kept = {}
        warnings = {
            step: f"{BEST}/{step} is not the best of this run. It is now in"
            for step in steps
            if step != kept.get("step")
        }
        stale_checkpoints.set_aside(directory, warnings)
        loss = kept.get("eval_loss", math.inf)
        if results.get("best_eval_loss", math.inf) < loss:
            log.warning(
                f"The weights of step {results['best_step']}, the best so far, are not in "
                f"{directory.folder}. It will hold the best from here on"
            )
        return loss

    def _close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Only alone: the other processes would be waiting in the next step, and not in a save.
        is_bad_input = isinstance(error, UserError | OSError) and jax.process_count() == 1
        is_bad_input |= isinstance(error, SharedError)
        if is_bad_input and self._unsaved and not _is_consumed(self._unsaved):
            self._save(self._unsaved)
        for saver in self._savers.values():
            with self._run.reporter.journal.doing("saving"):
                saver.close()


def _is_consumed(done: CompletedStep) -> bool:
    """Returns whether a later step has taken over the arrays of this one's state."""
    return any(leaf.is_deleted() for leaf in jax.tree.leaves(done.state))
