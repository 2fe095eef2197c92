"""The errors that end a command with one message and an exit status, and no traceback."""

import contextlib
import errno
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

ERROR_FILE = "MAXTEXT_ERROR_FILE"  # Set by `maxtext launch`, to learn why a process ended.
_ADVICE = {
    errno.ENOSPC: "free some space, or write to another disk",
    errno.EDQUOT: "free some space, or write to another disk",
    errno.EFBIG: "raise the limit on a file's size (ulimit -f), or write to another disk",
    errno.EROFS: "write to another disk",
}


class UserError(Exception):
    """A mistake in the keys, the data or the arguments of a call.

    The message names the key or file, the cause and the fix. The command line prints it, and exits
    with status 2.
    """


class SharedError(UserError):
    """An error that every process of a job raises at the same point, so they can still save."""


class RunError(RuntimeError):
    """A run that cannot go on, for a cause that needs no traceback: exit status 1."""


class Stopped(RuntimeError):
    """A signal ended the run cleanly. The exit status is 128 plus the signal's number."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}: {message}")
        self.status = 128 + number


class Overflow(RunError):
    """A model's weights are finite, and its output is not."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} are NaN or infinite, as the model's activations overflow. Its files may be "
            "damaged, or its run may have diverged; use another copy, or an earlier checkpoint"
        )


EXPECTED = UserError, RunError, OSError, MemoryError, KeyboardInterrupt


def refuse(obstacles: Iterable[str]) -> None:
    """Raises UserError with the first of these messages, if there is one."""
    for message in obstacles:
        raise UserError(message)


@contextlib.contextmanager
def collected(obstacles: list[str]) -> Iterator[None]:
    """Adds the message of a UserError to the list, and goes on after the `with` block."""
    try:
        yield
    except UserError as error:
        obstacles.append(str(error))


def exit_status(main: Callable[[], None]) -> int:
    """Calls `main`, reports an expected error, and returns the exit status.

    Any other error is raised again, for its traceback.
    """
    try:
        main()
    except Stopped as stopped:
        logging.getLogger(__name__).warning("The run was %s", stopped)
        _tell_launcher(f"the run was {stopped}")
        return stopped.status
    except EXPECTED as error:
        return report(error)[0]
    except Exception as error:
        _tell_launcher(f"process {os.environ.get('JAX_PROCESS_ID')}: {error!r}")
        raise
    return 0


def report(error: BaseException, prefix: str = "") -> tuple[int, str]:
    """Prints an error, and returns its exit status and its message.

    Only an unexpected error gets a traceback.
    """
    status, message = 2 if isinstance(error, UserError) else 1, str(error)
    if isinstance(error, PermissionError):
        status, message = 2, f"{error.filename or error}: permission denied"
    elif isinstance(error, OSError):
        message = describe(error)
    elif isinstance(error, MemoryError):
        message = f"out of memory ({message[:200]})" if message else "out of memory"
    elif isinstance(error, KeyboardInterrupt):
        status, message = 130, "interrupted"
    elif not isinstance(error, EXPECTED):
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {message[:1000]}"
    say(prefix + message)
    return status, message


def describe(error: OSError) -> str:
    """Returns an error of the operating system in one line: the file, the cause and any fix."""
    cause = error.strerror or f"{type(error).__name__}: {error}"
    place = f"{error.filename}: " if error.filename else ""
    advice = f"; {_ADVICE[error.errno]}" if error.errno in _ADVICE else ""
    return place + " ".join(str(cause).split())[:500] + advice


def as_os_error(error: Exception, path: str = "") -> OSError:
    """Returns the OSError behind a library's failure to write `path`.

    TensorStore and ArrayRecord raise ValueError or RuntimeError, with the system's words somewhere
    in a long text.
    """
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror or str(error), path or error.filename)
    for number in *_ADVICE, errno.EACCES, errno.EIO:
        if os.strerror(number) in str(error):
            return OSError(number, os.strerror(number), path)
    return OSError(None, str(error) or type(error).__name__, path)


def say(message: str) -> None:
    """Prints an error message to stderr, and passes it on to `maxtext launch`, if it is there."""
    # In one write, so that the lines of several processes do not mix.
    print(f"maxtext: error: {message}\n", end="", file=sys.stderr, flush=True)
    _tell_launcher(message)


def _tell_launcher(message: str) -> None:
    if path := os.environ.get(ERROR_FILE):
        with contextlib.suppress(OSError):
            Path(path).write_text(message, errors="replace")


def shorten(value: object, limit: int = 80) -> str:
    """Returns the repr of a value, cut to `limit` characters, for use in a message.

    All after the name of the secret key is left out, as a slip may have joined its value to it.
    """
    text = re.sub("(?<=hf_access_token)(?!['\"]$).+", "...", repr(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."
