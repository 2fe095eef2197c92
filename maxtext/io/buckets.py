"""Buckets on gs:// and s3://, through fsspec, for `storage`."""

import contextlib
import dataclasses
import errno
import functools
import importlib.util
import io
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from maxtext.errors import UserError, as_os_error

BUFFER_BYTES = 2**22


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
        raise as_os_error(error, path) from None


@dataclasses.dataclass(frozen=True)
class ObjectStore:
    """The buckets of one URL scheme, with the same methods as `local.LocalDisk`.

    A folder is a prefix that some object's name has, and an upload is either whole or absent.
    """

    prefix: str  # The scheme, as in "gs://".
    provider: str  # Whose credentials it needs, for messages.
    version_field: str  # The entry of fsspec's `info` that changes with an object's content.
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
        return fsspec.url_to_fs(self.prefix, use_listings_cache=False, **self.options)[0]

    def exists(self, path: str) -> bool:
        """Returns whether there is an object or a folder at the path."""
        with self._reaching(path):
            return self.client.exists(path)

    def is_folder(self, path: str) -> bool:
        """Returns whether any object lies under the path."""
        with self._reaching(path):
            return self.client.isdir(path)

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
        """Moves every object of a folder. It is not atomic."""
        if self.moves_folders:
            self.client.mv(folder, to, recursive=True)
            return
        paths = [self.prefix + path for path in self.client.find(folder) if not path.endswith("/")]
        if paths:  # All are copied before any is deleted.
            self.client.mv(paths, [to + path.removeprefix(folder) for path in paths])

    def remove(self, path: str) -> None:
        """Deletes an object, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self.client.rm_file(path)

    def open(self, path: str) -> IO[bytes]:
        """Opens an object for reading."""
        return buffered(self.client.open(path, "rb"))

    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        """Returns a range of an object's bytes."""
        if stop is not None and stop <= (start or 0):
            return b""  # HTTP cannot ask for an empty range.
        try:
            with _transferring(path):
                return self.client.cat_file(path, start=start, end=stop)
        except OSError as error:
            # S3 refuses a range that starts at the end, as every range of an empty object does.
            if error.errno == errno.EINVAL and self.client.size(path) <= (start or 0):
                return b""
            raise

    @contextlib.contextmanager
    def local_copy(self, path: str) -> Iterator[str]:
        """Downloads an object, and yields the path of the temporary copy."""
        with tempfile.NamedTemporaryFile() as copy:
            with _transferring(path):
                self.client.get_file(path, copy.name)
            yield copy.name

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
        """Raises UserError unless the folder's bucket can be listed. A folder needs no making."""
        bucket = self.prefix + folder.removeprefix(self.prefix).split("/")[0] + "/"
        with self._reaching(bucket):
            self.client.ls(bucket)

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


GCS = ObjectStore("gs://", "Google Cloud", "generation")
S3 = ObjectStore(
    "s3://",
    "AWS",
    "ETag",
    moves_folders=False,  # s3fs tries to copy each subfolder as an object, and fails.
    extra=("s3", "s3fs"),
    options={"default_block_size": 2**23},  # Else it reads 50 MB for a file's first bytes.
)
STORES = GCS, S3
