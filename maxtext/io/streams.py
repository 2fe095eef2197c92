"""Protects standard output and error, so that a run goes on when their reader goes away.

A pipe into `head` closes, and a terminal hangs up with its ssh session. Python would then raise
from every later `print`, and a run would end unsaved for want of its log.
"""

import errno
import io
import os
import sys
from typing import Any, TextIO

_READER_HAS_GONE = errno.EPIPE, errno.ECONNRESET


class _Log(io.FileIO):
    """Drops what cannot be written. There is nowhere left to report that."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


class _Output(io.FileIO):
    """Drops what nobody reads. Any other failure, such as a full disk, is raised once."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.has_failed, self._is_terminal = False, self.isatty()

    def write(self, content: Any) -> int:
        if self.has_failed:
            return len(content)
        try:
            return super().write(content)
        except OSError as error:
            self.has_failed = True
            if self._is_terminal or error.errno in _READER_HAS_GONE:
                return len(content)
            raise OSError(error.errno, error.strerror, "standard output") from None


def protect() -> None:
    """Replaces `sys.stdout` and `sys.stderr` with streams that survive the loss of their reader."""
    for descriptor, stream in (1, sys.stdout), (2, sys.stderr):
        if stream is None:  # The process was started without it.
            discard(descriptor)
    print_to(1)
    sys.stderr = _as_text(_Log(2, "w", closefd=False), sys.stderr)


def print_to(descriptor: int) -> None:
    """Makes `sys.stdout` a protected stream to this file descriptor."""
    sys.stdout = _as_text(_Output(descriptor), sys.stdout)


def output_is_closed() -> bool:
    """Returns whether the reader of standard output has gone, so that printing is in vain."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _Output) and raw.has_failed


def discard(descriptor: int) -> None:
    """Sends nowhere all that is written to a file descriptor from now on, by C++ code too."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)


def _as_text(file: io.FileIO, replaced: TextIO | None) -> TextIO:
    encoding = replaced.encoding if replaced else "utf-8"
    # The locale may lack some of a text's characters.
    return io.TextIOWrapper(
        io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True
    )
