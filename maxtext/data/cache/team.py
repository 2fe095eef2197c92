"""Lets the processes that write into one folder see each other, with no connection between them.

Each keeps one empty file there, whose name has its index, its stage and the time. So one listing
shows who is alive, whether the folder is shared at all, and no name is ever written twice: Google
Cloud Storage takes only one write a second to a name.

If clocks differ by more than LIFE_SECONDS, work may be done twice. The result is the same.
"""

import contextlib
import enum
import re
import threading
import time
from collections.abc import Callable, Iterator

from maxtext.io import storage
from maxtext.runtime.cluster import Place

LIFE_SECONDS = 60.0  # A process whose file is older has died.
ARRIVAL_SECONDS = 20.0  # In a bucket, the others are given so long to start.
_LONGEST_PAUSE_SECONDS = 2.0


class _Stage(enum.IntEnum):
    WORKING = 0
    WAITING = 1
    FINISHING = 2


class Team:
    """A context manager that announces this process to the others of its job in one folder."""

    def __init__(self, folder: str, place: Place) -> None:
        self._folder, self._place = folder, place
        self._stage, self._file = _Stage.WORKING, ""
        self._lock, self._has_left = threading.Lock(), threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="team", daemon=True)

    def __enter__(self) -> "Team":
        self._announce()
        self._began = time.monotonic()
        self._heartbeat.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._has_left.set()
        self._heartbeat.join()
        with contextlib.suppress(OSError):  # It would only look alive for a little longer.
            storage.remove(self._file)

    def members(self) -> list[int]:
        """Returns the sorted indices of the processes that are here, this one among them."""
        return sorted(self._stages())

    def await_arrivals(self, is_done: Callable[[], bool]) -> None:
        """Waits until all are here, or have had their time to come, or the work `is_done`.

        A local folder is not waited in, as other hosts may be unable to see it.
        """
        for _ in _polls() if storage.is_remote(self._folder) else ():
            is_late = time.monotonic() > self._began + ARRIVAL_SECONDS
            if is_late or len(self.members()) == self._place.count or is_done():
                return

    def await_last_turn(self, is_done: Callable[[], bool]) -> bool:
        """Waits for the others. Returns True to the one process that is to finish the work.

        That is the first member, once none is working. The rest get False when the work `is_done`,
        and the next of them takes over if the first dies.
        """
        self._announce(_Stage.WAITING)
        for _ in _polls():
            if is_done():
                break
            if min(stages := self._stages()) == self._place.index and self._others_wait(stages):
                # Two may both have thought themselves first. Each says so, and then looks again.
                self._announce(_Stage.FINISHING)
                if self._others_wait(self._stages()):
                    return not is_done()
                self._announce(_Stage.WAITING)
        return False

    def _others_wait(self, stages: dict[int, _Stage]) -> bool:
        others = (stage for index, stage in stages.items() if index != self._place.index)
        return all(stage == _Stage.WAITING for stage in others)

    def _stages(self) -> dict[int, _Stage]:
        """Returns the stage of each living process, by its index."""
        pattern = rf"(\d+)_of_{self._place.count}_stage_([012])_at_(\d+)"
        matches = (re.fullmatch(pattern, name) for name in storage.children(self._folder))
        files = sorted((int(m[3]), int(m[1]), _Stage(int(m[2]))) for m in matches if m)
        now = time.time_ns()
        alive = {index: stage for at, index, stage in files if abs(now - at) < LIFE_SECONDS * 1e9}
        return alive | {self._place.index: self._stage}

    def _announce(self, stage: _Stage | None = None) -> None:
        with self._lock:
            self._stage = self._stage if stage is None else stage
            who = f"{self._place.index}_of_{self._place.count}"
            new = f"{self._folder}/{who}_stage_{self._stage:d}_at_{time.time_ns()}"
            storage.write(new, b"")
            old, self._file = self._file, new
            if old:
                with contextlib.suppress(OSError):  # The newest file of an index is what counts.
                    storage.remove(old)

    def _beat(self) -> None:
        while not self._has_left.wait(LIFE_SECONDS / 6):
            with contextlib.suppress(OSError):  # The work's own writes will report it.
                self._announce()


def _polls() -> Iterator[None]:
    """Yields for ever: at once, and then after longer and longer pauses."""
    pause = 0.05
    while True:
        yield
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
