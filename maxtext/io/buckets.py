"""Buckets on gs:// and s3://, through fsspec, for `storage`."""

import contextlib
import dataclasses
import errno
import functools
import importlib.util
import io
import logging
import resource
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from maxtext.errors import UserError, as_os_error
from maxtext.io import concurrency, gcs

BUFFER_BYTES = 2**22
_CONNECTIONS = 2**14  # As good as no limit: the callers decide how many requests are open.
_REQUESTS_FOR_RANGES = 256
log = logging.getLogger(__name__)


def buffered(file: Any) -> IO[bytes]:
    """Wraps an open fsspec file in a buffer. A client may make a request for every small read."""
    return io.BufferedReader(file, BUFFER_BYTES)


@contextlib.contextmanager
def _transferring(path: str) -> Iterator[None]:
    """Turns a client's own errors into OSError, which is what a failing disk would raise."""
    try:
        yield
    except (UserError, OSError, MemoryError):
        raise
    except Exception as error:  # The clients' errors share no base class.
        raise _as_os_error(error, path) from None


def _as_os_error(error: Exception, path: str) -> OSError:
    if isinstance(error, OSError):
        return error
    status = str(getattr(error, "code", ""))  # Of gcsfs's HttpError, after its own retries.
    if status == "416":
        return OSError(errno.EINVAL, "the range is beyond the object's end", path)  # As s3fs does.
    if status == "429":
        cause = (
            "the bucket keeps answering 429, Too Many Requests. Google Cloud Storage takes one "
            "write a second to a name: stop any other job that writes there, and try again"
        )
        return OSError(errno.EBUSY, cause, path)
    return as_os_error(error, path)


def _adjust_s3fs(client: Any, connections: int) -> None:
    """Lifts botocore's limit of 10 connections."""
    client.config_kwargs = {"max_pool_connections": connections} | client.config_kwargs


@dataclasses.dataclass(frozen=True)
class ObjectStore:
    """The buckets of one URL scheme, with the same methods as `local.LocalDisk`.

    An upload is either whole or absent. A folder is a prefix that some object's name has, except
    in a Google bucket with a hierarchical namespace, where it stays when its objects are gone.
    """

    prefix: str  # The scheme, as in "gs://".
    provider: str  # Whose credentials it needs, for messages.
    version_field: str  # The entry of fsspec's `info` that changes with an object's content.
    adjust: Callable[[Any, int], None]  # Lets a new client open so many connections.
    try_ranges: Callable[..., list[bytes | None]] | None = None  # A quicker way than the client's.
    moves_folders: bool = True  # Whether the client's recursive `mv` works.
    extra: tuple[str, str] | None = None  # Our optional extra, and the module that it installs.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the client.

    @functools.cached_property
    def client(self) -> Any:
        """The fsspec file system. Only a job that names a bucket imports one."""
        if self.extra and not importlib.util.find_spec(self.extra[1]):
            raise UserError(
                f"{self.prefix} paths need the `{self.extra[0]}` extra: run `pip install "
                f"'.[{self.extra[0]}]'` in the project's folder, or use local paths"
            )
        import fsspec

        # Other hosts write while we read, so a cached listing would be wrong. Only the scheme is
        # given, as fsspec would take a "::" in a name for a chain of file systems.
        options = {"use_listings_cache": False, "skip_instance_cache": True, **self.options}
        client = fsspec.url_to_fs(self.prefix, **options)[0]
        self.adjust(client, _CONNECTIONS)
        return client

    def exists(self, path: str) -> bool:
        """Returns whether there is an object or a folder at the path."""
        with self._reaching(path):
            return self.client.exists(path)

    def is_folder(self, path: str) -> bool:
        """Returns whether the path is a folder."""
        with self._reaching(path):
            return self.client.isdir(path)

    def holds_files(self, folder: str) -> bool:
        """Returns whether any object lies under the path, but for the markers of folders."""
        with self._reaching(folder):
            return any(not path.endswith("/") for path in self.client.find(folder))

    def children(self, folder: str) -> list[str]:
        """Returns the names in a folder that exists."""
        with self._reaching(folder):
            paths = [path.rstrip("/") for path in self.client.ls(folder, detail=False)]
        # A web console marks a folder with an empty object, which is listed inside that folder.
        itself = folder.removeprefix(self.prefix).rstrip("/")
        return [path.rpartition("/")[2] for path in paths if path != itself]

    def glob(self, pattern: str) -> list[tuple[str, int, str]]:
        """Returns the path, size and version of each matching object, sorted by path."""
        with self._reaching(pattern):
            found = self.client.glob(pattern, detail=True)
        return [
            (self.prefix + path, int(info["size"]), str(info.get(self.version_field)))
            for path, info in sorted(found.items())
            if info["type"] == "file" and not path.endswith("/")
        ]

    def move(self, folder: str, to: str) -> None:
        """Moves every object of a folder. It is atomic only in a hierarchical namespace."""
        with _transferring(folder):
            if self.moves_folders:
                # A hierarchical namespace renames only into a folder that exists. An upload makes
                # its folders, and unlike `makedirs` it needs no rights on the bucket's root.
                self.remove(self._write_probe(to.rpartition("/")[0]))
                self.client.mv(folder, to, recursive=True)
                return
            found = self.client.find(folder)
            paths = [self.prefix + path for path in found if not path.endswith("/")]
            if paths:  # All are copied before any is deleted.
                self.client.mv(paths, [to + path.removeprefix(folder) for path in paths])

    def remove(self, path: str) -> None:
        """Deletes an object, if it is there."""
        with contextlib.suppress(FileNotFoundError), _transferring(path):
            self.client.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        """Deletes every object of a folder."""
        with _transferring(folder):
            self.client.rm(folder, recursive=True)

    def open(self, path: str) -> IO[bytes]:
        """Opens an object for reading."""
        return buffered(self.client.open(path, "rb"))

    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        """Returns a range of an object's bytes."""
        if stop is not None and stop <= (start or 0):
            return b""  # HTTP cannot ask for an empty range.
        try:
            with _transferring(path):
                return self._read_in_turn(path, start, stop)
        except OSError as error:
            # A range that starts at the end is refused, as is every range of an empty object.
            if error.errno == errno.EINVAL and self.client.size(path) <= (start or 0):
                return b""
            raise

    def _read_in_turn(self, path: str, start: int | None, stop: int | None) -> bytes:
        import fsspec.asyn

        if (turns := concurrency.turns()) is None:
            return self.client.cat_file(path, start=start, end=stop)

        async def read() -> bytes:
            async with turns:  # fsspec's coroutines are named with an underscore.
                return await self.client._cat_file(path, start=start, end=stop)

        return fsspec.asyn.sync(self.client.loop, read)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | OSError]:
        """Returns the bytes of each (path, start, stop), or why they cannot be read."""
        found: list[Any] = [None] * len(ranges)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # A connection is an open file.
        requests = min(_REQUESTS_FOR_RANGES, files // 4) if files > 0 else _REQUESTS_FOR_RANGES
        with _transferring(ranges[0][0]):
            if self.try_ranges:
                found = self.try_ranges(self.client, ranges, requests)
            if left := [index for index, content in enumerate(found) if content is None]:
                columns = map(list, zip(*(ranges[index] for index in left), strict=True))
                answers = self.client.cat_ranges(*columns, batch_size=requests)
                for index, answer in zip(left, answers, strict=True):
                    if isinstance(answer, Exception):
                        answer = _as_os_error(answer, ranges[index][0])
                        answer = b"" if answer.errno == errno.EINVAL else answer  # See `read`.
                    found[index] = answer
        return found

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """Yields a temporary local path, then uploads that file to `path`."""
        with tempfile.NamedTemporaryFile() as copy:
            yield copy.name
            with _transferring(path):
                self.client.put_file(copy.name, path)

    def write(self, path: str, content: bytes) -> None:
        """Uploads an object."""
        with _transferring(path):
            self.client.pipe_file(path, content)

    def require_writable(self, folder: str, key: str) -> None:
        """Writes an object into the folder and deletes it. Raises UserError if it cannot write."""
        try:
            probe = self._write_probe(folder)
        except FileNotFoundError:
            raise UserError(
                f"{key}: cannot reach the bucket of {folder}, which does not exist; check its name "
                f"and your {self.provider} credentials"
            ) from None
        except OSError as error:
            raise UserError(
                f"{key}: cannot write to {folder} ({_cause(error)}); your {self.provider} "
                "credentials must allow creating objects there"
            ) from None
        try:
            self.remove(probe)
        except OSError as error:
            cause = _cause(error)
            log.warning(f"{key}: nothing in {folder} can be deleted or written again ({cause})")

    def _write_probe(self, folder: str) -> str:
        """Writes an empty object under a name that no other process takes, and returns its path."""
        self.write(path := f"{folder}/.write_check_{uuid.uuid4().hex}", b"")
        return path

    @contextlib.contextmanager
    def _reaching(self, path: str) -> Iterator[None]:
        """Explains a failed look-up, which is where a wrong name or missing credentials show."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The clients' errors share no base class.
            raise UserError(
                f"cannot reach the bucket of {path} ({type(error).__name__}: {str(error)[:200]}); "
                f"check its name and your {self.provider} credentials"
            ) from None


def _cause(error: OSError) -> str:
    return " ".join(str(error.strerror or error).split())[:400]


GCS = ObjectStore("gs://", "Google Cloud", "generation", gcs.adjust, gcs.try_ranges)
S3 = ObjectStore(
    "s3://",
    "AWS",
    "ETag",
    _adjust_s3fs,
    moves_folders=False,  # s3fs tries to copy each subfolder as an object, and fails.
    extra=("s3", "s3fs"),
    options={"default_block_size": 2**23},  # Else it reads 50 MB for a file's first bytes.
)
STORES = GCS, S3
