"""Runs a tracker on its own thread, so that a slow or failing one cannot stall or end a run."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

from maxtext.reporting.trackers import Tracker

_MAX_WAITING = 200_000
_CLOSING_SECONDS = 30
log = logging.getLogger(__name__)


class Background:
    """Opens a tracker and calls it on a thread of its own. Its errors become warnings."""

    def __init__(
        self, name: str, open_tracker: Callable[[], Tracker], timeout_seconds: float = 2
    ) -> None:
        self._name, self._timeout_seconds, self._warned = name, timeout_seconds, set[str]()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last_flush = object()
        self._caught_up = threading.Event()
        self._caught_up.set()
        self._thread = threading.Thread(None, self._serve, "tracker", [open_tracker], daemon=True)
        self._thread.start()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Queues one step's values. They are dropped if the tracker is far behind."""
        self._enqueue(lambda tracker: tracker.write(step, values))

    def flush(self) -> None:
        """Queues a flush, and does not wait for it. It is skipped if a later one is already queued.

        A bucket takes one upload a second, so a run that flushes faster would fall ever further
        behind.
        """
        self._last_flush = own = object()
        self._enqueue(lambda tracker: tracker.flush() if self._last_flush is own else None)

    def catch_up(self) -> None:
        """Flushes, and waits up to `timeout_seconds` for everything so far to be written.

        It does not wait if the tracker is still behind from the last call.
        """
        self.flush()
        if self._caught_up.is_set() and self._thread.is_alive():
            self._caught_up.clear()
            self._enqueue(lambda _: self._caught_up.set())
            self._caught_up.wait(self._timeout_seconds)

    def close(self) -> None:
        """Closes the tracker, and waits a bounded time for what is queued."""
        self._enqueue(lambda tracker: tracker.close())
        self._calls.put(None)
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn("does not answer", "its last records are lost")

    def _enqueue(self, call: Callable[[Tracker], None]) -> None:
        if self._calls.qsize() > _MAX_WAITING:
            self._warn("is far behind", "records are being dropped")
        elif self._thread.is_alive():
            self._calls.put(call)

    def _serve(self, open_tracker: Callable[[], Tracker]) -> None:
        try:
            tracker = open_tracker()
        except Exception as error:
            self._warn("cannot be opened, so the run goes on without it", error)
            self._caught_up.set()
            return
        for call in iter(self._calls.get, None):
            try:
                call(tracker)
            except Exception as error:
                self._warn("has failed, and may lack records; the run goes on", error)

    def _warn(self, what: str, cause: object) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning("%s %s: %s", self._name, what, str(cause)[:300])
