"""Log lines and progress bars, on standard error."""

import contextlib
import contextvars
import logging
import sys
import time
from collections.abc import Callable, Iterator

from absl import logging as absl_logging

_PLAIN_PROGRESS_SECONDS = 10
_OUR_LOGGERS = "maxtext", "maxtext_kernels"
_leaders_level = contextvars.ContextVar("leaders_level", default=logging.INFO)
log = logging.getLogger(__name__)


class _Stderr(logging.Handler):
    """Looks the stream up each time, as a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def start_logging(is_leader: bool) -> None:
    """Logs our lines in MaxText's format, and keeps the libraries' to their errors.

    A logger of ours that the user's program has given a handler is left to that.
    """
    handler = _Stderr()
    handler.setFormatter(absl_logging.PythonFormatter())
    for ours in map(logging.getLogger, _OUR_LOGGERS):
        if not ours.handlers:
            ours.handlers, ours.propagate = [handler], False
    # Any host may have to give up a kernel, so any may warn of that.
    logging.getLogger("maxtext_kernels").setLevel(logging.WARNING)
    set_leader(is_leader)
    absl_logging.set_verbosity(absl_logging.ERROR)


def set_leader(is_leader: bool) -> None:
    """Says whether this is process 0. The others log only errors."""
    logging.getLogger("maxtext").setLevel(_leaders_level.get() if is_leader else logging.ERROR)


@contextlib.contextmanager
def logging_restored() -> Iterator[None]:
    """Undoes `start_logging` at its end. Inside it, the user's level for "maxtext" holds."""
    loggers = list(map(logging.getLogger, [*_OUR_LOGGERS, "absl", "datasets", "gguf", ""]))
    before = [(own.handlers.copy(), own.propagate, own.level) for own in loggers]
    verbosity, token = (
        absl_logging.get_verbosity(),
        _leaders_level.set(loggers[0].level or logging.INFO),
    )
    # absl would give a root logger without a handler its own, which would show all lines again.
    logging.root.handlers = logging.root.handlers or list(filter(None, [logging.lastResort]))
    try:
        yield
    finally:
        _leaders_level.reset(token)
        absl_logging.set_verbosity(verbosity)
        for own, (handlers, propagate, level) in zip(loggers, before, strict=True):
            own.handlers, own.propagate = handlers, propagate
            own.setLevel(level)


def on_terminal() -> bool:
    """Returns whether this process logs, and does so to a terminal."""
    return sys.stderr.isatty() and log.isEnabledFor(logging.INFO)


def duration(seconds: float) -> str:
    """Returns a time in words, in the largest unit of which it has at least two."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(share done, note)`. Off a terminal there is no bar, and `show` does nothing."""
    if not on_terminal():
        yield lambda done, note: None
        return
    from rich import progress
    from rich.console import Console

    def text(field: str) -> progress.TextColumn:
        return progress.TextColumn(field, markup=False)

    columns = (
        text("{task.description}"),
        progress.BarColumn(20),
        text("{task.fields[note]}"),
        progress.TimeRemainingColumn(),
        text("left"),
    )
    console = Console(stderr=True, soft_wrap=True)
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=1, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yields `show(share done)`, which moves a bar, or off a terminal logs a line now and then."""
    last_line = time.monotonic()
    with progress_bar(title) as show:

        def update(done: float) -> None:
            nonlocal last_line
            show(done, f"{done:.0%}")
            if not on_terminal() and time.monotonic() - last_line > _PLAIN_PROGRESS_SECONDS:
                log.info("%s: %.0f%%", title, 100 * done)
                last_line = time.monotonic()

        yield update
