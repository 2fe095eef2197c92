"""The local file system, for `storage`.

It uses the standard library and not fsspec, whose import would slow the start of every command.
"""

import contextlib
import fcntl
import glob
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from maxtext.errors import UserError, as_os_error

log = logging.getLogger(__name__)


class LocalDisk:
    """Local files, with the methods of `buckets.ObjectStore` that are not only for buckets."""

    def exists(self, path: str) -> bool:
        """Returns whether there is a file or folder at the path."""
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        """Returns whether the path is a folder."""
        return os.path.isdir(path)

    def children(self, folder: str) -> list[str]:
        """Returns the names in a folder that exists."""
        return os.listdir(folder)

    def glob(self, pattern: str) -> list[tuple[str, int, str]]:
        """Returns the path, size and modification time of each matching file, sorted by path."""
        files = []
        for path in sorted(glob.glob(pattern, recursive=True)):
            if os.path.isdir(path):
                continue
            if not os.path.isfile(path):
                raise UserError(f"{path} is a link that leads nowhere, or is not a regular file")
            status = os.stat(path)
            files.append((path, status.st_size, str(status.st_mtime_ns)))
        return files

    def move(self, folder: str, to: str) -> None:
        """Renames a folder, and makes the parents of its new path."""
        os.makedirs(os.path.dirname(to), exist_ok=True)
        os.rename(folder, to)

    def remove(self, path: str) -> None:
        """Deletes a file, if it is there."""
        Path(path).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        """Deletes a folder with all that it holds."""
        shutil.rmtree(folder)

    def open(self, path: str) -> IO[bytes]:
        """Opens a file for reading."""
        return open(path, "rb")

    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        """Returns a range of a file's bytes."""
        with open(path, "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if stop is None else stop - (start or 0))

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """Yields a temporary path beside `path`, then syncs that file and renames it to `path`."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        partial = Path(f"{path}.{uuid.uuid4().hex}.partial")
        try:
            yield str(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            if error.filename not in (None, "", str(partial)):
                raise
            raise as_os_error(error, path) from None  # A failed write names no file by itself.
        finally:
            partial.unlink(missing_ok=True)

    def write(self, path: str, content: bytes) -> None:
        """Writes a file atomically."""
        with self.writing(path) as partial:
            Path(partial).write_bytes(content)

    def require_writable(self, folder: str, key: str) -> None:
        """Makes the folder, and raises UserError if it cannot be made or written."""
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise UserError(f"{key}: cannot make {folder}: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise UserError(f"{key}: {folder} cannot be written; choose another folder")


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Locks a local folder against other jobs, or raises UserError if one of them holds it.

    The operating system releases the lock when this process ends, however it ends.
    """
    with contextlib.ExitStack() as cleanup:
        # NFS locks only what is open for writing, which a folder cannot be.
        for path, flags in (folder, os.O_RDONLY), (f"{folder}/.lock", os.O_RDWR | os.O_CREAT):
            try:
                cleanup.callback(os.close, handle := os.open(path, flags))
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                raise UserError(
                    f"another job is running in {folder}; stop it, or choose another run_name"
                ) from None
            except OSError as error:
                cause = error.strerror
        else:
            log.warning("%s cannot be locked (%s): start no second job in it", folder, cause)
        yield
