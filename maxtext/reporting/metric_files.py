"""Writes metrics as MaxText's gcs_metrics does: a file of JSON lines for each period of steps."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from maxtext.io import storage
from maxtext.reporting import losses
from maxtext.reporting.trackers import Tracker, json_line

FOLDER = "metrics"  # In the run's folder.
_NAME = re.compile(r"metrics_step_(\d{6,})_to_step_(\d{6,})\.txt(\.\w+\.partial)?")


@dataclasses.dataclass
class _File:
    """The records of the steps from `first` to `last`."""

    first: int
    last: int
    lines: list[str] = dataclasses.field(default_factory=list)
    stored_as: str = ""  # The path of an earlier state of it, if one was written.
    has_news: bool = True


class MetricFiles(Tracker):
    """Keeps each step's records in exactly one file, whose name gives its first and last step.

    An unfinished period is written too, under the name of its steps so far. That file is removed
    once a longer one replaces it. Scripts read all files of the folder, so a resumed run first
    drops the records of the steps that it will repeat.
    """

    def __init__(self, folder: str, run_name: str, period: int, first_step: int) -> None:
        self._folder, self._run_name, self._period = folder, run_name, period
        self._files: list[_File] = []  # The newest, after any that could not be written yet.
        self._go_back_to(first_step)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Adds the record of a step or of an evaluation. MaxText's files hold no other kind."""
        if not values.keys() & {losses.TRAINING, losses.EVALUATION}:
            return
        place = max(0, step)  # An evaluation before training has step -1.
        if not self._files or self._files[-1].first // self._period != place // self._period:
            self._files.append(_File(place, place))
        file = self._files[-1]
        file.lines.append(json_line(step, values, self._run_name))
        file.last, file.has_news = place, True

    def flush(self) -> None:
        """Writes the files that have new records."""
        for file in self._files:
            if file.has_news:
                self._store(file)
        del self._files[:-1]

    def _store(self, file: _File) -> None:
        path = self._path(file.first, file.last)
        storage.write(path, "".join(file.lines).encode())
        if file.stored_as not in ("", path):
            storage.remove(file.stored_as)
        file.stored_as, file.has_news = path, False

    def _path(self, first: int, last: int) -> str:
        return f"{self._folder}/metrics_step_{first:06}_to_step_{last:06}.txt"

    def _go_back_to(self, step: int) -> None:
        """Drops the records from `step` on, and reopens the file that has the step before it."""
        spans = []
        for name in filter(None, map(_NAME.fullmatch, storage.children(self._folder))):
            if name[3]:  # A kill cut its writing short.
                storage.remove(f"{self._folder}/{name[0]}")
            else:
                spans.append((int(name[1]), int(name[2])))
        spans.sort()
        longest = dict(spans)  # A kill may have come before a shorter state was removed.
        for first, last in spans:
            path = self._path(first, last)
            if first >= step or last < longest[first]:
                storage.remove(path)
            elif last >= step - 1:
                lines = storage.read(path).decode(errors="replace").splitlines(keepends=True)
                kept = list(itertools.takewhile(lambda line: _step_of(line) < step, lines))
                self._files.append(_File(first, step - 1, kept, path, has_news=last >= step))
        self.flush()


def _step_of(line: str) -> float:
    """Returns the step of a training step's record, and -1 for any other line."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if losses.TRAINING in (record := json.loads(line)):
            return float(record["step"])
    return -1
