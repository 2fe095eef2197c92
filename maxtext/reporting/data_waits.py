"""Warns when training is slowed by waiting for data."""

import logging

# A wait is worth a line if it is over both.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.05
_ADVICE = (
    "If that goes on, raise grain_worker_count or, for a cache in a bucket, grain_num_threads; or "
    "put data_cache_dir on a local disk"
)
log = logging.getLogger(__name__)


class DataWaits:
    """Adds up the waits of the steps since the last log line."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._seconds = self._waited = 0.0
        self._has_advised = False

    def add(self, step: int, seconds: float, waited: float) -> None:
        """Counts a step that took `seconds`, of which it `waited` for its batch."""
        self._steps.append(step)
        self._seconds, self._waited = self._seconds + seconds, self._waited + waited

    def report(self) -> None:
        """Logs the wait if it slowed those steps, with advice the first time, and starts anew."""
        if self._waited > max(_LEAST_SECONDS, _LEAST_SHARE * self._seconds):
            first, last = self._steps[0], self._steps[-1]
            steps = f"step {last}" if first == last else f"steps {first} to {last}"
            log.warning(
                f"Waiting for data took {self._waited:.2f} s, or "
                f"{self._waited / self._seconds:.0%} of {steps}"
                + ("" if self._has_advised else f". {_ADVICE}")
            )
            self._has_advised = True
        self._steps, self._seconds, self._waited = [], 0.0, 0.0
