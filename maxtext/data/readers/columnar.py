"""Reads Parquet and Arrow files."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maxtext.data.readers.stream import Records, Stream

_ROWS_AT_A_TIME = 256


def read_parquet(stream: Stream, column: str | None) -> Records:
    """Yields one column of a Parquet file; with no column named, each row as a dict."""

    def columns() -> Iterator[pa.Array]:
        # Buffered, or a whole row group is read at once, however large it is.
        file = pq.ParquetFile(
            stream.seekable(), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        name, done = column and stream.column(1, column, file.schema_arrow.names), 0
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=name and [name], use_threads=False):
            done += len(batch)
            stream.records_done = done / file.metadata.num_rows
            yield batch.column(0) if name else batch

    return _values(stream, columns())


def read_arrow(stream: Stream, column: str | None) -> Records:
    """Yields one column of an Arrow file or stream; with no column named, each row as a dict."""

    def columns() -> Iterator[pa.Array]:
        if stream.head.startswith(b"ARROW1"):
            file = pa.ipc.open_file(stream.seekable())
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = file = pa.ipc.open_stream(stream.binary())
        name = column and stream.column(1, column, file.schema.names)
        for batch in batches:
            array = batch.column(name) if name else batch
            array.validate(full=True)  # Arrow trusts a file's offsets unless it is asked not to.
            for start in range(0, len(array), _ROWS_AT_A_TIME):
                yield array.slice(start, _ROWS_AT_A_TIME)

    return _values(stream, columns())


def _values(stream: Stream, columns: Iterator[pa.Array | pa.RecordBatch]) -> Records:
    done = 0
    try:
        for array in columns:
            is_rows = isinstance(array, pa.RecordBatch)
            yield from enumerate(_rows(array) if is_rows else array.to_pylist(), done + 1)
            done += len(array)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise stream.error(done + 1, f"the file is damaged from about here: {error}") from None
    except MemoryError:
        cause = "the next batch of rows does not fit in memory, so its stated size may be damaged"
        raise stream.error(done + 1, cause) from None


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    fields = {field.name: field for field in batch.schema}
    for row in batch.to_pylist():
        yield {name: _as_written(value, fields[name]) for name, value in row.items()}


def _as_written(value: Any, field: pa.Field) -> Any:
    """Returns a value as it was before Arrow gave it a type.

    A struct has every key that any row has, with null where this one lacks it, so nulls are
    dropped. JSON is stored as text, and a map as pairs.
    """
    kind = field.type
    if isinstance(value, str | bytes):
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        # Older releases of PyArrow do not know the type, and leave its name in the metadata.
        name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        return _parsed(text) if getattr(kind, "extension_name", name) == "arrow.json" else text
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {k: _as_written(v, kind.field(k)) for k, v in value.items() if v is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {str(key): _as_written(item, kind.item_field) for key, item in value}
    items = getattr(kind, "value_field", None)
    if isinstance(value, list) and items and not pa.types.is_primitive(items.type):
        return [_as_written(item, items) for item in value]
    return value


def _parsed(text: str) -> Any:
    """Returns the value in a JSON column. `datasets` leaves plain text there as it is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
