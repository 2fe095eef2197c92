"""Files that may be local or on gs://. A path is a string."""

import contextlib
import dataclasses
import fcntl
import functools
import glob
import io
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from maxtext.errors import UserError

REMOTE = "gs://"
_REMOTE_BUFFER = 2**22
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class File:
    path: str
    size: int
    version: str  # Changes whenever the file is written.
    filesystem: Any = None  # An fsspec one, for a file that is neither local nor on gs://.


def is_remote(path: str) -> bool:
    return path.startswith(REMOTE)


def absolute(path: str) -> str:
    if is_remote(path):
        return path.rstrip("/")
    if re.match(r"[a-z][a-z0-9]*://", path):
        raise UserError(f"{path} is neither a local path nor a gs:// one; copy the files to either")
    return os.path.abspath(os.path.expanduser(path))


@functools.cache
def _gcs() -> Any:
    import fsspec  # Only jobs that name a bucket load its client.

    # Other hosts write while we read, so a remembered listing would be wrong.
    return fsspec.filesystem("gs", use_listings_cache=False)


def _look(method: str, path: str, **options: Any) -> Any:
    """The first contact with a bucket is where a wrong name or missing credentials show."""
    try:
        return getattr(_gcs(), method)(path, **options)
    except Exception as error:  # The client's errors share no base class.
        raise UserError(
            f"cannot reach the bucket of {path} ({type(error).__name__}: {str(error)[:200]}); "
            "check its name and your Google Cloud credentials"
        ) from None


def exists(path: str) -> bool:
    return _look("exists", path) if is_remote(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    return _look("isdir", path) if is_remote(path) else os.path.isdir(path)


def children(folder: str) -> list[str]:
    if not is_folder(folder):
        return []
    paths = _look("ls", folder, detail=False) if is_remote(folder) else os.listdir(folder)
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def move(folder: str, to: str) -> None:
    if is_remote(folder):
        _gcs().mv(folder, to, recursive=True)
    else:
        os.makedirs(os.path.dirname(to), exist_ok=True)
        os.rename(folder, to)


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Holds a local folder against other jobs. The system lets go when this process ends."""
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


def find(pattern: str) -> list[File]:
    """The files that a path, a folder or a glob names, sorted by path."""
    pattern = absolute(pattern)
    if is_folder(pattern):
        # What is beside the data in a folder: .DS_Store, _SUCCESS, .git/ and the like.
        files = _glob(glob.escape(pattern) + "/**/*")
        return [file for file in files if not re.search("/[._]", file.path[len(pattern) :])]
    # Brackets are more often part of a name than a character class, so that reading comes first.
    for reading in dict.fromkeys([glob.escape(pattern), pattern.replace("[", "[[]"), pattern]):
        if files := _glob(reading):
            return files
    return []


def _glob(pattern: str) -> list[File]:
    if is_remote(pattern):
        found = _look("glob", pattern, detail=True)
        return [
            File(REMOTE + path, int(info["size"]), f"{info.get('generation')}")
            for path, info in sorted(found.items())
            if info["type"] == "file" and not path.endswith("/")
        ]
    paths = sorted(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))
    for path in paths:
        if not os.path.isfile(path):
            raise UserError(f"{path} is a link that leads nowhere, or is not a regular file")
    stats = map(os.stat, paths)
    return [File(p, s.st_size, str(s.st_mtime_ns)) for p, s in zip(paths, stats, strict=True)]


def open_binary(file: File) -> IO[bytes]:
    filesystem = file.filesystem or (_gcs() if is_remote(file.path) else None)
    if filesystem is None:
        return open(file.path, "rb")
    # The client makes a request for every read, however small.
    return io.BufferedReader(filesystem.open(file.path, "rb"), _REMOTE_BUFFER)


def read(path: str, start: int | None = None, stop: int | None = None) -> bytes:
    if is_remote(path):
        return _gcs().cat_file(path, start=start, end=stop)
    with open(path, "rb") as file:
        file.seek(start or 0)
        return file.read(-1 if stop is None else stop - (start or 0))


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """For libraries that read only local files. A local file is its own copy."""
    if not is_remote(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        _gcs().get_file(path, copy.name)
        yield copy.name


@contextlib.contextmanager
def writing(path: str) -> Iterator[str]:
    """A local path to fill. Readers see the old file or all of the new one, even after a kill."""
    if is_remote(path):
        with tempfile.NamedTemporaryFile() as copy:
            yield copy.name
            _gcs().put_file(copy.name, path)
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    partial = Path(f"{path}.{uuid.uuid4().hex}.partial")
    try:
        yield str(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: str, content: bytes) -> None:
    if is_remote(path):
        _gcs().pipe_file(path, content)
        return
    with writing(path) as partial:
        Path(partial).write_bytes(content)


def require_writable(folder: str, key: str) -> None:
    """Makes the folder, or says which key names one that cannot be written."""
    if is_remote(folder):
        _look("ls", REMOTE + folder.removeprefix(REMOTE).split("/")[0] + "/")
        return
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UserError(f"{key}: cannot make {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise UserError(f"{key}: {folder} cannot be written; choose another folder")


class Log:
    """A file that only grows. An object on gs:// cannot, so there `flush` uploads all of it; or,
    in pieces, only the latest of PATH, PATH.00001, and so on."""

    def __init__(self, path: str, in_pieces: bool) -> None:
        self._path, self._in_pieces = path, in_pieces
        self._remote, self._piece = bytearray(), 0
        if is_remote(path) and in_pieces:
            self._piece = len(pieces(path))
        elif is_remote(path) and exists(path):
            self._remote += read(path)

    def append(self, content: bytes) -> None:
        if is_remote(self._path):
            self._remote += content
        else:
            with open(self._path, "ab") as file:
                file.write(content)

    def flush(self) -> None:
        if self._remote:
            write(self._path + f".{self._piece:05}" * bool(self._piece), bytes(self._remote))
        if self._in_pieces and len(self._remote) > _REMOTE_BUFFER:
            self._remote, self._piece = bytearray(), self._piece + 1


def pieces(path: str) -> list[File]:
    """Of a `Log`, in order."""
    return [
        f for f in _glob(glob.escape(path) + "*") if re.fullmatch(r"(\.\d+)?", f.path[len(path) :])
    ]
