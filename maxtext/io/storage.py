"""Reads, writes and lists files that are local, on gs:// or on s3://. A path is a string."""

import dataclasses
import errno
import glob
import os
import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import IO

from maxtext.errors import UserError
from maxtext.io import buckets, local
from maxtext.io.local import exclusive as exclusive

_LOCAL = local.LocalDisk()
_PIECE_BYTES = 2**22  # A `Log` in pieces starts another beyond this size.


@dataclasses.dataclass(frozen=True)
class File:
    """A file that was found. Its three fields are part of the name of a token cache."""

    path: str
    size: int
    version: str  # Changes with the content: the modification time, generation or ETag.

    def open(self) -> IO[bytes]:
        """Opens the file for reading. It is buffered and seekable."""
        return _store(self.path).open(self.path)

    def is_unchanged(self) -> bool:
        """Returns whether it still has this size and version. Raises OSError if it has gone."""
        if not (found := _glob(glob.escape(self.path))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return found == [self]


def _store(path: str) -> local.LocalDisk | buckets.ObjectStore:
    return next((store for store in buckets.STORES if path.startswith(store.prefix)), _LOCAL)


def _bucket_store(path: str) -> buckets.ObjectStore:
    store = _store(path)
    assert isinstance(store, buckets.ObjectStore), f"{path} is not in a bucket"
    return store


def is_remote(path: str) -> bool:
    """Returns whether the path is in a bucket."""
    return _store(path) is not _LOCAL


def absolute(path: str) -> str:
    """Returns the absolute form of a user's path. Raises UserError for an unknown URL scheme."""
    if is_remote(path):
        return path.rstrip("/")
    if re.match(r"[a-z][a-z0-9]*://", path):
        raise UserError(
            f"{path} is neither a local path nor a gs:// or s3:// one; copy the files to one of "
            "those"
        )
    return os.path.abspath(os.path.expanduser(path))


def exists(path: str) -> bool:
    """Returns whether there is a file or a folder at the path."""
    return _store(path).exists(path)


def is_folder(path: str) -> bool:
    """Returns whether the path is a folder. In most buckets, a folder is never empty."""
    return _store(path).is_folder(path)


def holds_files(folder: str) -> bool:
    """Returns whether there is any file under a bucket's folder, at any depth."""
    return _bucket_store(folder).holds_files(folder)


def children(folder: str) -> list[str]:
    """Returns the names directly inside a folder, in no order; none if it is not a folder."""
    return _store(folder).children(folder) if is_folder(folder) else []


def find(pattern: str) -> list[File]:
    """Returns the files that a path, a folder (recursively) or a glob names, sorted by path."""
    pattern = absolute(pattern)
    if is_folder(pattern):
        # Leaves out what lies beside the data: .DS_Store, _SUCCESS, .git/ and the like.
        files = _glob(glob.escape(pattern) + "/**/*")
        return [file for file in files if not re.search("/[._]", file.path[len(pattern) :])]
    # Brackets are more often part of a name than a character class, so literal ones come first.
    for candidate in dict.fromkeys([glob.escape(pattern), pattern.replace("[", "[[]"), pattern]):
        if files := _glob(candidate):
            return files
    return []


def _glob(pattern: str) -> list[File]:
    return [File(*found) for found in _store(pattern).glob(pattern)]


def move(folder: str, to: str) -> None:
    """Moves a folder to a path that does not exist yet. Only a local move is atomic."""
    _store(folder).move(folder, to)


def remove(path: str) -> None:
    """Deletes a file, if it is there."""
    _store(path).remove(path)


def remove_folder(folder: str) -> None:
    """Deletes a folder with all that it holds."""
    _store(folder).remove_folder(folder)


def read(path: str, start: int | None = None, stop: int | None = None) -> bytes:
    """Returns a file's bytes from `start` up to `stop`; fewer if the file ends before that."""
    return _store(path).read(path, start, stop)


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes | OSError]:
    """Returns the bytes of each (path, start, stop), or the error that `read` would raise.

    The paths must be in buckets of one scheme, and no range may be empty. Hundreds of requests are
    open at once, from one thread.
    """
    return _bucket_store(ranges[0][0]).read_ranges(ranges) if ranges else []


def writing(path: str) -> AbstractContextManager[str]:
    """Yields a local path to fill, which replaces `path` when the context ends without an error.

    Readers see the old file or all of the new one, even after a kill.
    """
    return _store(path).writing(path)


def write(path: str, content: bytes) -> None:
    """Writes a file atomically, and makes the folders above it."""
    _store(path).write(path, content)


def require_writable(folder: str, key: str) -> None:
    """Makes a local folder, or tries a write in a bucket's. Raises UserError if that fails.

    Any number of processes may call it at once. `key` is the config key that named the folder.
    """
    _store(folder).require_writable(folder, key)


class Log:
    """An append-only file.

    An object in a bucket cannot be appended to, so there `flush` uploads all of it again. With
    `in_pieces` it uploads only the latest of PATH, PATH.00001 and so on, which `pieces` lists.
    On gs://, which takes one write a second to a name, `flush` may first have to wait for that.
    """

    def __init__(self, path: str, in_pieces: bool) -> None:
        self._path, self._in_pieces, self._is_remote = path, in_pieces, is_remote(path)
        self._content, self._piece = bytearray(), 0  # Of the object that `flush` uploads.
        self._has_news, self._next_upload = False, 0.0  # By `time.monotonic`.
        if self._is_remote and in_pieces:
            self._piece = len(pieces(path))
        elif self._is_remote and exists(path):
            self._content += read(path)

    def append(self, content: bytes) -> None:
        """Adds bytes at the end: at once to a local file, and at the next `flush` to a bucket."""
        if self._is_remote:
            self._content += content
            self._has_news = True
        else:
            with open(self._path, "ab") as file:
                file.write(content)

    def flush(self) -> None:
        """Uploads what was appended, if the file is in a bucket."""
        if self._has_news:
            time.sleep(max(0, self._next_upload - time.monotonic()))
            path = f"{self._path}.{self._piece:05}" if self._piece else self._path
            write(path, bytes(self._content))
            self._has_news = False
            self._next_upload = time.monotonic() + (_store(path) is buckets.GCS)
        if self._in_pieces and len(self._content) > _PIECE_BYTES:
            self._content, self._piece = bytearray(), self._piece + 1


def pieces(path: str) -> list[File]:
    """Returns the files of the `Log` at this path, in the order in which they were written."""
    files = _glob(glob.escape(path) + "*")
    return [file for file in files if re.fullmatch(r"(\.\d+)?", file.path[len(path) :])]
