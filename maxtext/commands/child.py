"""Runs a child process that never outlives this one, and says why it failed."""

import contextlib
import ctypes
import functools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
# Where a log may name the cause of a failure, the most telling first. Of each, the last one counts.
_ERROR_LINES = (
    r"^maxtext: error: (.*(?:\n  .*)*)",
    r"^Traceback \(most recent call last\):\n(?:\s.*\n)*(\S.*)",
    r"\] (The run was stopped by .*)",
    r"^F\d{4} [^\]\n]*\] (.*)",  # A fatal check in C++.
    r"^(Fatal Python error: .*)",
)


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Catches SIGTERM, SIGINT and SIGHUP, and yields the list to which each one is appended."""
    received: list[int] = []
    with contextlib.ExitStack() as cleanup:
        for number in _STOP_SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # As under nohup.
            before = signal.signal(number, lambda number, frame: received.append(number))
            cleanup.callback(signal.signal, number, before)
        yield received


def run_python(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    output: IO[bytes],
    timeout_seconds: float,
    signals: Sequence[int],
) -> int | None:
    """Runs Python with this process's search path, and with `variables` as its environment.

    Returns its exit status, or None if the timeout or one of `signals` came first. Either way,
    it and all that it started have ended.
    """
    die_with_us = None
    if sys.platform == "linux":  # For when we are killed outright.
        die_with_us = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    process = subprocess.Popen(
        [sys.executable, "-P", *arguments],
        env={**variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=die_with_us,
    )
    deadline = time.monotonic() + timeout_seconds
    try:
        while process.poll() is None and not signals and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return process.returncode
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def describe_failure(status: int, log: str) -> str:
    """Returns why a process ended with this status: the signal, and the error in its log."""
    matches = (re.findall(pattern, log, re.MULTILINE) for pattern in _ERROR_LINES)
    error = next((found[-1][:1000] for found in matches if found), "")
    if status > 0:
        return f"it ended with status {status}" + (
            f": {error}" if error else ", and named no error"
        )
    names = {number.value: number.name for number in signal.Signals}
    killed = f"it was killed by {names.get(-status, f'signal {-status}')}"
    if status == -signal.SIGKILL:
        return f"{killed}, as happens when memory runs out"
    return f"{killed}: {error}" if error and status == -signal.SIGABRT else killed
