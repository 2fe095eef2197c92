"""Turns records in memory into files, so that they are read as any other data is."""

import dataclasses
import hashlib
import io
import json
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import IO, Any

import pyarrow as pa

from maxtext.errors import UserError, shorten
from maxtext.io import storage

FOLDER = "_data"  # Beside the runs' folders.
_ROWS_AT_A_TIME = 1024
log = logging.getLogger(__name__)


def store(name: str, data: Any, output_folder: str) -> str:
    """Writes a list of dicts, an Arrow table or a `datasets.Dataset` to a file. Returns its path.

    The file is named by its content. So equal data has one file and one token cache, and the run's
    keys still name its data after the program has ended. `name` is the argument's, for messages.
    """
    _require_records(name, data)
    with tempfile.TemporaryFile() as temporary:
        if (parts := _arrow_parts(name, data)) is not None:
            suffix = "arrow"
            _write_arrow(parts, temporary)
        else:
            suffix = "jsonl"
            temporary.writelines(_json_lines(name, data))
        temporary.seek(0)
        digest = hashlib.file_digest(temporary, "sha256").hexdigest()[:16]
        path = f"{output_folder}/{FOLDER}/{name}_{digest}.{suffix}"
        if not storage.exists(path):
            storage.require_writable(f"{output_folder}/{FOLDER}", "base_output_directory")
            temporary.seek(0)
            with storage.writing(path) as local, open(local, "wb") as copy:
                shutil.copyfileobj(temporary, copy)
    return path


@dataclasses.dataclass(frozen=True)
class InMemory(storage.File):
    """JSON Lines that were never written to a disk."""

    content: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, name: str, records: Iterable[Any]) -> "InMemory":
        """Returns a file with a line for each record. Messages call it by `name`."""
        content = b"".join(_json_lines(name, records))
        return cls(name, len(content), "", content)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(io.BytesIO(self.content))


def _require_records(name: str, data: Any) -> None:
    if isinstance(data, Mapping):
        raise UserError(
            f"{name} is a dict of {shorten(list(data))}. Of a DatasetDict, pass one split, as in "
            f'{name}["train"]; of columns, pass pyarrow.table({name})'
        )
    if isinstance(data, bytes) or not isinstance(data, Sized):
        raise UserError(
            f"{name} must be a list of dicts, an Arrow table or a datasets.Dataset, not "
            f"{type(data).__name__}. A run must be able to read its data again, so make a list of "
            "an iterator"
        )
    if not len(data):
        raise UserError(f"{name} has no records")


def as_table(name: str, data: Any) -> pa.Table | None:
    """Returns anything that Arrow can read, such as a DataFrame, as a table; else None."""
    if not hasattr(data, "__arrow_c_stream__"):
        return None
    try:
        return pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, ValueError) as error:
        raise UserError(
            f"{name} is no table of named columns, each of one type: {str(error)[:300]}. Pass only "
            "the columns that are needed, or a list of dicts"
        ) from None


def _arrow_parts(name: str, data: Any) -> Iterable[pa.Table] | None:
    """Returns the parts of a table, or None for data that must be read record by record."""
    if hasattr(data, "with_format"):  # A datasets.Dataset, which may be shuffled or filtered.
        if data.format["type"] == "custom":  # Arrow's format would drop its transform.
            return None
        return data.with_format("arrow", data.format["columns"]).iter(_ROWS_AT_A_TIME)
    if (table := as_table(name, data)) is None:
        return None
    return (table.slice(start, _ROWS_AT_A_TIME) for start in range(0, len(table), _ROWS_AT_A_TIME))


def _write_arrow(parts: Iterable[pa.Table], file: IO[bytes]) -> None:
    writer = None
    for part in parts:
        writer = writer or pa.ipc.new_stream(file, part.schema.remove_metadata())
        writer.write(part.combine_chunks())  # So the file does not depend on how it lay in memory.
    if writer:
        writer.close()


def _json_lines(name: str, records: Iterable[Any]) -> Iterator[bytes]:
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise UserError(
                f'{name}[{index}] must be a dict, such as {{"text": ...}} or {{"messages": ...}}, '
                f"not {shorten(record)}"
            )
        try:
            yield json.dumps(dict(record), ensure_ascii=False, default=_plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}[{index}] cannot be stored as JSON: {error}") from None


def _plain(value: Any) -> Any:
    """Returns an array, or one of NumPy's numbers, as Python's lists and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
