"""The journal of a run: its starts, its checkpoints, and where its time went.

A run is started again at each resume. Every start appends events to journal.jsonl: "start" with its
config, then "time" and "checkpoint" as it trains, and "end" unless it is killed. The goodput and
the HTML report are computed from them.
"""

import collections
import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from maxtext.errors import Stopped
from maxtext.io import storage
from maxtext.reporting.background import Background

FILE = "journal.jsonl"
FORMAT_VERSION = 2
ACTIVITIES = {
    "steps": "Training steps",
    "redone": "Steps redone after a restart",
    "starting": "Starting",
    "compiling": "Compiling",
    "data": "Waiting for data",
    "evaluating": "Evaluating",
    "saving": "Saving",
    "other": "Logging and the rest",
}
_MAX_SECONDS_UNWRITTEN = 60


@dataclasses.dataclass
class Attempt:
    """One start of a run, as the journal records it."""

    facts: dict[str, Any]  # Its "start" event. Empty if a later format version wrote that.
    first_step: int
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # By activity.
    # By the step of each checkpoint: the seconds spent in steps when its save began.
    saved: dict[int, float] = dataclasses.field(default_factory=dict)
    outcome: str = ""  # Empty if it is running, or was killed.
    time: float = 0  # The Unix time of its latest event.


def read(folder: str) -> list[Attempt]:
    """Returns the starts in the journal of a run's folder, oldest first."""
    starts: list[Attempt] = []
    for file in storage.pieces(f"{folder}/{FILE}"):
        for line in storage.read(file.path).splitlines():
            # A crash may have cut a line short.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                entry = json.loads(line)
                if entry["event"] == "start":
                    is_known = entry["format_version"] <= FORMAT_VERSION
                    starts.append(Attempt(entry if is_known else {}, int(entry["step"])))
                start, seconds = starts[-1], entry["seconds"]
                start.seconds = {name: float(seconds.get(name, 0)) for name in ACTIVITIES}
                start.time, start.outcome = float(entry["time"]), str(entry.get("outcome", ""))
                if entry["event"] == "checkpoint":
                    start.saved[int(entry["step"])] = start.seconds["steps"]
    return starts


def kept_checkpoints(starts: Sequence[Attempt], index: int) -> dict[int, float]:
    """Returns `saved` of the start at `index`, without the steps that a later start repeated."""
    back_to = min((start.first_step for start in starts[index + 1 :]), default=float("inf"))
    return {step: seconds for step, seconds in starts[index].saved.items() if step < back_to}


def time_spent(starts: Sequence[Attempt]) -> dict[str, float]:
    """Returns the seconds of all starts by activity. The time between starts is not counted.

    Steps after a start's last kept checkpoint count as "redone", if another start followed.
    """
    total = dict.fromkeys(ACTIVITIES, 0.0)
    for index, start in enumerate(starts):
        for name, seconds in start.seconds.items():
            total[name] += seconds
        if start is not starts[-1]:
            kept = max(kept_checkpoints(starts, index).values(), default=0)
            lost = start.seconds.get("steps", 0) - kept
            total["steps"], total["redone"] = total["steps"] - lost, total["redone"] + lost
    return total


class Journal:
    """Times the activities of this start, and writes its events.

    `earlier` are the run's earlier starts, and `began` is the `time.monotonic()` of this one.
    """

    def __init__(
        self, writers: Sequence[Background], earlier: list[Attempt], first_step: int, began: float
    ) -> None:
        self._writers, self._earlier, self._began = writers, earlier, began
        self.step = self._first_step = first_step
        self._seconds = collections.defaultdict(float, starting=time.monotonic() - began)
        self._written_at = time.monotonic()

    @contextlib.contextmanager
    def recording(self, facts: Mapping[str, Any]) -> Iterator[None]:
        """Writes a "start" event with the facts, and at the end an "end" event with the outcome."""
        self.write("start", format_version=FORMAT_VERSION, **facts)
        try:
            yield
        except BaseException as error:
            cause = str(error)[:500] or type(error).__name__
            self.write("end", outcome=cause if isinstance(error, Stopped) else f"failed: {cause}")
            raise
        self.write("end", outcome="finished")

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Adds the time spent in the context to one of ACTIVITIES."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.count(activity, time.monotonic() - started)

    def count(self, activity: str, seconds: float) -> None:
        """Adds seconds to one of ACTIVITIES."""
        self._seconds[activity] += seconds

    def made_step(self, step: int, seconds: float, data_seconds: float) -> None:
        """Counts the seconds of a finished step, of which it waited `data_seconds` for its batch.

        Now and then it writes a "time" event.
        """
        self.step = step
        self._seconds["steps"] += seconds - data_seconds
        self._seconds["data"] += data_seconds
        # Often enough that a kill loses little of the account, however short or long the run.
        period = min(_MAX_SECONDS_UNWRITTEN, self._seconds["steps"] / 20)
        if time.monotonic() - self._written_at > period:
            self.write("time")

    def write(self, event: str, **fields: Any) -> None:
        """Writes an event, with the seconds of each activity so far.

        For a "checkpoint" event, it waits briefly until the event is stored.
        """
        entry = {"event": event, "time": time.time(), "seconds": self._so_far(), **fields}
        self._written_at = time.monotonic()
        for writer in self._writers:
            writer.write(self.step, entry)
            if event == "checkpoint":
                writer.catch_up()
            else:
                writer.flush()

    def time_spent(self) -> dict[str, float]:
        """Returns the seconds by activity of the whole run, this start included."""
        return time_spent([*self._earlier, Attempt({}, self._first_step, self._so_far())])

    def _so_far(self) -> dict[str, float]:
        other = time.monotonic() - self._began - sum(self._seconds.values())
        return {**self._seconds, "other": max(0, other)}
