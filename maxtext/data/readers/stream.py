"""An open data file, as all readers see it."""

import contextlib
import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from maxtext.errors import UserError, shorten
from maxtext.io import storage

MAX_RECORD_SIZE = 2**28  # Characters or bytes.
_HEAD_SIZE = 2**16

# Pairs of a place and a value. The place counts from 1: lines in text formats, and else records.
Records = Iterator[tuple[int, Any]]


class Stream:
    """An open data file that decompresses, decodes on request, and tracks its progress.

    `head` is its first 64 KB after decompression, and `unit` is what a place in it counts: "line"
    or "record". Use `open_stream` to make one.
    """

    def __init__(self, file: storage.File, cleanup: contextlib.ExitStack) -> None:
        self.path, self._size, self._cleanup = file.path, file.size, cleanup
        self.file, self.unit = file, "record"
        self.records_done: float | None = None  # Set by readers that do not read front to back.
        self._raw = cleanup.enter_context(file.open())
        self._magic = self._raw.read(4)
        self.head: bytes = self.binary().read(_HEAD_SIZE)
        # As json.loads does: by the byte-order mark, else by where the zero bytes are.
        self.encoding = json.detect_encoding(self.head)

    @property
    def done(self) -> float:
        """The fraction of the file that has been read."""
        if self.records_done is not None:
            return self.records_done
        return self._raw.tell() / max(1, self._size)

    @property
    def suffix(self) -> str:
        """The file's extension in lower case, without the dot or a .gz or .zst after it."""
        match = re.search(r"\.(\w+?)(\.gz|\.zstd?)?$", self.path.lower())
        return match[1] if match else ""

    def error(self, place: int, cause: str) -> UserError:
        """Returns a UserError that names the file and the line or record."""
        return UserError(f"{self.path}, {self.unit} {place}: {cause}")

    def binary(self) -> Any:
        """Returns the decompressed bytes as a file, from the start."""
        self._raw.seek(0)
        if self._codec == "zstd":
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(_Unowned(self._raw), "zstd"))
        return gzip.GzipFile(fileobj=self._raw) if self._codec else self._raw

    def text(self) -> IO[str]:
        """Returns the decoded text as a file, from the start, with universal newlines.

        A byte that does not decode becomes a surrogate, so that `check_text` can say where it is.
        """
        self.unit = "line"
        return self._cleanup.enter_context(
            io.TextIOWrapper(self.binary(), self.encoding, errors="surrogateescape")
        )

    def lines(self) -> Iterator[str]:
        """Yields the lines of the text, and raises UserError for one that is too long."""
        text = self.text()
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_SIZE), ""), 1):
            if len(line) == MAX_RECORD_SIZE:
                raise self.error(number, f"a line may have up to {MAX_RECORD_SIZE:,} characters")
            yield line

    def seekable(self) -> IO[bytes]:
        """Returns the decompressed bytes as a seekable file: a temporary copy, if need be."""
        return self._spooled() if self._codec else self._raw

    def local_path(self) -> str:
        """Returns a local path with the decompressed bytes: a temporary copy, if need be."""
        return self._spooled().name if self._codec or "://" in self.path else self.path

    def check_text(self, place: int, text: str, spans_lines: bool = False) -> None:
        """Raises UserError if the text holds bytes that did not decode.

        With `spans_lines`, `place` is the text's first line, and the error names the exact one.
        """
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError as error:
            if spans_lines:
                place += text.count("\n", 0, error.start)
            near = shorten(text[max(0, error.start - 20) : error.end + 20])
            raise self.error(place, f"{near} is not valid text; save the file as UTF-8") from None

    def column(
        self, place: int, wanted: str, present: Iterable[str], or_tokens: bool = True
    ) -> str:
        """Returns a column's name as this file spells it, or raises UserError if it has none.

        With `or_tokens`, a `tokens` column stands in for a missing `text`.
        """
        present = list(present)
        name = find_column(wanted, present)
        if name is None and or_tokens and wanted == "text":
            name = find_column("tokens", present)
        if name is None:
            raise self.error(
                place,
                f"there is no column {wanted!r}, only {shorten(present, 300)}; "
                "name one in train_data_columns or eval_data_columns",
            )
        return name

    @property
    def _codec(self) -> str:
        if self._magic.startswith(b"\x1f\x8b\x08"):
            return "gzip"
        return "zstd" if self._magic == b"\x28\xb5\x2f\xfd" else ""

    def _spooled(self) -> IO[bytes]:
        copy = self._cleanup.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.binary(), copy)
        copy.flush()
        return copy


class _Unowned(io.RawIOBase):
    """Keeps a decompressor from closing the file under it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


def find_column(wanted: str, present: list[str]) -> str | None:
    """Returns the name in `present` that matches, ignoring case and outer spaces; else None."""
    if wanted in present:
        return wanted
    return {loose_name(name): name for name in reversed(present)}.get(wanted.casefold())


def loose_name(name: str) -> str:
    """Returns a column's name without its case and outer spaces."""
    return name.strip().casefold()


@contextlib.contextmanager
def open_stream(file: storage.File) -> Iterator[Stream]:
    """Opens a file as a Stream. A failure to read or decompress it becomes a UserError."""
    with contextlib.ExitStack() as cleanup:
        try:
            yield Stream(file, cleanup)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise UserError(f"{file.path} cannot be read, or is damaged: {error}") from None
