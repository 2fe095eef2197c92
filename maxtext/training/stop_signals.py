"""What all processes must decide alike between two steps: to stop on a signal, or to save by the
clock. They ask each other about once a second."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from maxtext.runtime import cluster

_MAX_STEPS_UNASKED = 100
log = logging.getLogger(__name__)


class StopSignals:
    def __init__(self, save_seconds: float) -> None:
        """A `save_seconds` of 0 never saves by the clock."""
        self._save_seconds, self._saved_at = save_seconds, time.monotonic()
        self._signal = self._steps_unasked = 0

    @contextlib.contextmanager
    def hearing_signals(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) * (
            threading.current_thread() is threading.main_thread()
        )
        before = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _hear(self, number: int, frame: Any) -> None:
        self._signal = self._signal or number
        if number == signal.SIGINT:  # A second Ctrl-C does not wait.
            signal.signal(number, signal.SIG_DFL)

    def after_step(self, seconds: float) -> tuple[int, bool]:
        """The signal that ends the run here, or 0; and whether a save is due."""
        if self._steps_unasked:
            self._steps_unasked -= 1
            return 0, False
        is_due = 0 < self._save_seconds <= time.monotonic() - self._saved_at
        in_a_second = min(_MAX_STEPS_UNASKED, int(1 / seconds)) * (jax.process_count() > 1)
        answers = cluster.gather(self._signal, is_due, in_a_second)
        self._steps_unasked = int(answers[:, 2].min())
        if is_due := bool(answers[0, 1]):
            self._saved_at = time.monotonic()
        return int(answers[:, 0].max()), is_due
