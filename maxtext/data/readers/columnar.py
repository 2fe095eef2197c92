"""Reads Parquet and Arrow files."""

from collections.abc import Iterator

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


def _values(stream: Stream, columns: Iterator[pa.Array]) -> Records:
    done = 0
    try:
        for array in columns:
            yield from enumerate(array.to_pylist(), done + 1)
            done += len(array)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise stream.error(done + 1, f"the file is damaged from about here: {error}") from None
    except MemoryError:
        cause = "the next batch of rows does not fit in memory, so its stated size may be damaged"
        raise stream.error(done + 1, cause) from None
