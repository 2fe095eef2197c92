"""Makes all processes agree, between two steps, to stop on a signal or to save on a timer."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from maxtext.runtime import cluster

_MAX_STEPS_BETWEEN_POLLS = 100


def _stopping_signals() -> list[signal.Signals]:
    """Returns the signals that end a run cleanly. SIGHUP is one unless it is ignored (nohup)."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if is_ignored else [signal.SIGHUP])]


class StopSignals:
    """Catches SIGTERM, SIGINT and SIGHUP. The processes poll each other about once a second."""

    def __init__(self, save_seconds: float, owns_process: bool = True) -> None:
        """A save is due every `save_seconds`; with 0, never.

        A second Ctrl-C does not wait for the step. It kills the process, or without `owns_process`
        raises KeyboardInterrupt.
        """
        self._on_second_ctrl_c: Any = signal.SIG_DFL if owns_process else signal.default_int_handler
        self._save_seconds, self._saved_at = save_seconds, time.monotonic()
        self._signal = self._steps_until_poll = 0
        self._steps_are_long = True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handles the signals inside it. Python allows that only on the main thread."""
        before = {}
        if threading.current_thread() is threading.main_thread():
            before = {n: signal.signal(n, self._handle) for n in _stopping_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def may_act(self) -> bool:
        """Returns whether the run may stop or save after the current step. All processes agree.

        It is always true after a step of over a second, so that a signal never waits for two of
        them.
        """
        if jax.process_count() > 1:
            return not self._steps_until_poll
        return bool(self._signal) or self._save_is_due() or self._steps_are_long

    def after_step(self, seconds: float, has_state: bool) -> tuple[int, bool]:
        """Returns the signal that ends the run here, or 0; and whether a save is due.

        Every process must call it after every step, with the time that the step took. The state
        must be at hand if `may_act` said so. Without it, both wait for the next step.
        """
        self._steps_are_long = seconds > 1
        if self._steps_until_poll or not has_state:
            self._steps_until_poll = max(0, self._steps_until_poll - 1)
            return 0, False
        steps_in_a_second = min(_MAX_STEPS_BETWEEN_POLLS, int(1 / seconds))
        wait = steps_in_a_second if jax.process_count() > 1 else 0
        signals, due, waits = cluster.gather(self._signal, self._save_is_due(), wait).T
        self._steps_until_poll = int(waits.min())
        if due[0]:  # Process 0's clock decides.
            self._saved_at = time.monotonic()
        return int(signals.max()), bool(due[0])

    def _save_is_due(self) -> bool:
        return 0 < self._save_seconds <= time.monotonic() - self._saved_at

    def _handle(self, number: int, frame: Any) -> None:
        self._signal = self._signal or number
        if number == signal.SIGINT:
            signal.signal(number, self._on_second_ctrl_c)
