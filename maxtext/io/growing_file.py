"""A user's file that one process extends over a long time, locally or in a bucket."""

import contextlib
import fcntl
import os
import time

from maxtext.errors import UserError, as_os_error
from maxtext.io import storage

_SECONDS_BETWEEN_UPLOADS = 10
_SHARE_OF_UPLOADS = 0.1  # Of all the time, at most.
_SECONDS_BETWEEN_WRITES_TO_A_NAME = 1  # Google Cloud Storage's limit.


class GrowingFile:
    """Appends to a file. Nothing is changed, or made, before the first `append`.

    A local file gets the bytes at once, and is locked against a second writer until `close`. An
    object in a bucket cannot be appended to, so it is uploaded whole from time to time.

    Attributes:
      keep: how many of the bytes that are there now stay. The first `append` drops the others.
    """

    def __init__(self, path: str) -> None:
        self.keep, self._path, self._has_begun = 0, path, False
        self._cleanup, self._is_locked = contextlib.ExitStack(), False
        self._content, self._has_news = bytearray(), False  # In a bucket.
        self._uploaded_at, self._next_upload = -float("inf"), 0.0  # By `time.monotonic`.
        if not storage.is_remote(path) and os.path.exists(path):
            self._lock(os.O_RDONLY)

    def append(self, content: bytes) -> None:
        """Adds bytes at the end."""
        if storage.is_remote(self._path):
            self._append_in_bucket(content)
        else:
            try:
                self._append_locally(content)
            except OSError as error:
                raise as_os_error(error, self._path) from None  # A failed write names no file.
        self._has_begun = True

    def close(self) -> None:
        """Uploads what is left, and gives up the lock."""
        with self._cleanup:
            if self._has_news:
                since = time.monotonic() - self._uploaded_at
                time.sleep(max(0, _SECONDS_BETWEEN_WRITES_TO_A_NAME - since))
                self._upload()

    def _append_locally(self, content: bytes) -> None:
        if not self._is_locked:  # It was absent, and another job may have made it since.
            self._lock(os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        with open(self._path, "ab") as file:
            if not self._has_begun:
                file.truncate(self.keep)
            file.write(content)

    def _append_in_bucket(self, content: bytes) -> None:
        if self.keep and not self._has_begun:
            self._content += storage.read(self._path, 0, self.keep)
        self._content += content
        self._has_news = True
        if time.monotonic() >= self._next_upload:
            self._upload()

    def _upload(self) -> None:
        started, self._has_news = time.monotonic(), False
        storage.write(self._path, bytes(self._content))
        self._uploaded_at = time.monotonic()
        pause = (self._uploaded_at - started) / _SHARE_OF_UPLOADS
        self._next_upload = self._uploaded_at + max(_SECONDS_BETWEEN_UPLOADS, pause)

    def _lock(self, flags: int) -> None:
        taken = UserError(f"another job is writing {self._path}; stop it, or name another file")
        try:
            handle = os.open(os.path.realpath(self._path), flags, 0o666)
        except FileExistsError:
            raise taken from None
        self._cleanup.callback(os.close, handle)
        self._is_locked = True
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._cleanup.close()
            raise taken from None
        except OSError:  # Some network file systems have no locks.
            pass
