"""Reads any data file as a sequence of records with several columns."""

from collections.abc import Sequence

from maxtext.data.readers import documents, json_text
from maxtext.data.readers.documents import Reading
from maxtext.data.readers.stream import Records, Stream, open_stream


def read(stream: Stream, reading: Reading, columns: Sequence[str]) -> Records:
    """Yields each record as a dict.

    JSON, Parquet and Arrow give all columns. Other formats give only the named ones, at most two.
    """
    kind = documents.find_format(stream, reading)
    if kind == "json":
        yield from json_text.values(stream)
    elif kind in ("parquet", "arrow"):
        from maxtext.data.readers import columnar  # Loads PyArrow.

        yield from (columnar.read_parquet if kind == "parquet" else columnar.read_arrow)(
            stream, None
        )
    else:
        with open_stream(stream.file) as again:
            streams = zip((stream, again), columns, strict=False)
            values = [documents.records(s, reading, name) for s, name in streams]
            for cells in zip(*values, strict=True):
                named = zip(columns, cells, strict=True)
                yield cells[0][0], {name: _text(value) for name, (_, value) in named}


def _text(value: object) -> object:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
