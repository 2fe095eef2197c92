"""Reads what a run's folder records: its starts, its metrics and its checkpoints."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from maxtext.checkpoints.directory import CheckpointDirectory
from maxtext.checkpoints.record import METADATA, Damaged, read_record
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.reporting import journal, losses, trackers
from maxtext.reporting.journal import Attempt
from maxtext.reporting.pages import series, settings
from maxtext.reporting.pages.series import Series

_QUIET_SECONDS = 300  # A running job writes to its journal at least once a minute.
_REQUESTS = 16  # At a time, to a bucket.


class Stretch(NamedTuple):
    """The steps from `first` up to `stop`, which one start made and no later start repeated."""

    start: Attempt
    first: int
    stop: float


@dataclasses.dataclass
class RunHistory:
    """A run's starts, its metrics by name, and the steps of its complete checkpoints, in order."""

    name: str
    folder: str
    starts: list[Attempt]
    series: dict[str, Series]
    checkpoints: list[int]

    @property
    def facts(self) -> dict[str, Any]:
        """The "start" event of the latest start, with its config and versions."""
        return self.starts[-1].facts if self.starts else {}

    @property
    def state(self) -> str:
        """How the latest start ended, or else whether it still seems to be running."""
        if not self.starts:
            return "unknown"
        if self.starts[-1].outcome:
            return self.starts[-1].outcome.partition(":")[0]
        is_recent = time.time() - self.starts[-1].time < _QUIET_SECONDS
        return "running" if is_recent else "killed, or stalled"

    @property
    def cause(self) -> str:
        """What the latest start said as it failed or was stopped; otherwise empty."""
        return self.starts[-1].outcome.partition(":")[2].strip() if self.starts else ""

    @property
    def spent(self) -> dict[str, float]:
        """The seconds of all starts, by activity."""
        return journal.time_spent(self.starts)

    @property
    def steps(self) -> int:
        """The number of steps that the run has reached."""
        made = self.series.get(losses.TRAINING)
        return int(made.steps[-1]) + 1 if made else 0

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        """Which start made which of the run's steps. There is at least one stretch.

        The first starts at -1, the step of an evaluation before training.
        """
        stepped = [start for start in self.starts if start.seconds.get("steps")]
        found, stop = [], math.inf
        for start in reversed(stepped or self.starts[-1:] or [Attempt({}, 0)]):
            if start.first_step < stop:
                found.append(Stretch(start, start.first_step, stop))
                stop = start.first_step
        return [found[-1]._replace(first=-1), *reversed(found[:-1])]

    @property
    def kept_starts(self) -> list[Attempt]:
        """The starts whose steps the run still consists of."""
        return [stretch.start for stretch in self.stretches]

    @functools.cached_property
    def changes(self) -> list[settings.Change]:
        """The settings that changed in the course of the run's steps."""
        return settings.all_changes(self.kept_starts)

    @property
    def is_repeatable(self) -> bool:
        """Whether all of the run's steps were made with the latest start's settings."""
        return not settings.all_changes([*self.kept_starts, *self.starts[-1:]])

    @property
    def missing_checkpoints(self) -> list[int]:
        """The steps whose save began, and that are pruned, damaged or not wholly written."""
        begun = (journal.kept_checkpoints(self.starts, i) for i in range(len(self.starts)))
        return sorted(set().union(*begun) - set(self.checkpoints))


def read(name: str, folder: str, metrics: Sequence[str]) -> RunHistory:
    """Returns the history of the run in a folder, with its losses and these other metrics."""
    starts = journal.read(folder)
    declared = [loss.metric for start in starts for loss in losses.declared(start.facts)]
    names = list(dict.fromkeys([losses.TRAINING, losses.EVALUATION, *declared, *metrics]))
    found = series.read(f"{folder}/{trackers.METRICS}", names)
    return RunHistory(name, folder, starts, found, _complete_checkpoints(folder))


def _complete_checkpoints(folder: str) -> list[int]:
    """Looks in the folder itself, as the journal knows only that a save began."""
    directory = CheckpointDirectory(f"{folder}/checkpoints")
    steps = sorted(directory.steps())
    with ThreadPoolExecutor(_REQUESTS) as pool:
        complete = list(pool.map(functools.partial(_is_complete, directory), steps))
    return [step for step, is_there in zip(steps, complete, strict=True) if is_there]


def _is_complete(directory: CheckpointDirectory, step: int) -> bool:
    """Returns whether its save ended and its record is whole. The large files are not read."""
    items, metadata = directory.items(step), f"{directory.folder}/{step}/{METADATA}"
    if not (directory.is_marked(step) and storage.is_folder(items) and storage.exists(metadata)):
        return False
    try:
        read_record(items)
    except (Damaged, FileNotFoundError):  # A running job may prune it meanwhile.
        return False
    except UserError:
        pass  # A later release wrote it.
    return True
