"""Every start of a run: what it ran with, where it saved, and where its time went."""

import collections
import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from maxtext.errors import Stopped
from maxtext.io import storage
from maxtext.reporting.background import Background

FILE = "journal.jsonl"
FORMAT_VERSION = 1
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
T = TypeVar("T")


@dataclasses.dataclass
class Attempt:
    facts: dict[str, Any]  # Empty if a later release wrote them.
    first_step: int
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # By activity.
    saved: dict[int, float] = dataclasses.field(default_factory=dict)  # Seconds in steps by then.
    outcome: str = ""  # Empty if it is running, or was killed.
    time: float = 0  # Of its latest entry.


def read(folder: str) -> list[Attempt]:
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
    """Those of one start that no later start went back behind."""
    back_to = min((start.first_step for start in starts[index + 1 :]), default=float("inf"))
    return {step: seconds for step, seconds in starts[index].saved.items() if step < back_to}


def time_spent(starts: Sequence[Attempt]) -> dict[str, float]:
    """By activity. The time between two starts is not the run's."""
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
    def __init__(
        self, writers: Sequence[Background], earlier: list[Attempt], first_step: int, began: float
    ) -> None:
        self._writers, self._earlier, self._began = writers, earlier, began
        self.step = self._first_step = first_step
        self._seconds = collections.defaultdict(float, starting=time.monotonic() - began)
        self._written_at = time.monotonic()

    @contextlib.contextmanager
    def recording(self, facts: Mapping[str, Any]) -> Iterator[None]:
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
        started = time.monotonic()
        try:
            yield
        finally:
            self._seconds[activity] += time.monotonic() - started

    def awaited(self, batches: Iterator[T]) -> Iterator[T]:
        while True:
            with self.doing("data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def made_step(self, step: int, seconds: float) -> None:
        self.step = step
        self._seconds["steps"] += seconds
        # Often enough that a kill loses little of the account, however short or long the run.
        period = min(_MAX_SECONDS_UNWRITTEN, self._seconds["steps"] / 20)
        if time.monotonic() - self._written_at > period:
            self.write("time")

    def write(self, event: str, **fields: Any) -> None:
        entry = {"event": event, "time": time.time(), "seconds": self._so_far(), **fields}
        self._written_at = time.monotonic()
        for writer in self._writers:
            writer.write(self.step, entry)
            writer.catch_up() if event == "checkpoint" else writer.flush()

    def time_spent(self) -> dict[str, float]:
        return time_spent([*self._earlier, Attempt({}, self._first_step, self._so_far())])

    def _so_far(self) -> dict[str, float]:
        other = time.monotonic() - self._began - sum(self._seconds.values())
        return {**self._seconds, "other": max(0, other)}
