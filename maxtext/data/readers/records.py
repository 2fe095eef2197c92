"""Reads any data file as a sequence of records with several columns."""

import dataclasses
from collections.abc import Sequence

from maxtext.data.readers import delimited, documents, json_text, plain, tf_example
from maxtext.data.readers.documents import Reading
from maxtext.data.readers.stream import Records, Stream


def read(stream: Stream, reading: Reading, columns: Sequence[str]) -> Records:
    """Yields each record as a dict of all its columns.

    A table's header is the line that has one of `columns`. Plain text goes under the first of them.
    """
    kinds = (documents.find_format(stream, dataclasses.replace(reading, column=c)) for c in columns)
    kind = next((kind for kind in kinds if kind != "plain"), "plain")
    if kind in ("parquet", "arrow"):
        from maxtext.data.readers import columnar  # Loads PyArrow.

        return (columnar.read_parquet if kind == "parquet" else columnar.read_arrow)(stream, None)
    if kind == "json":
        return json_text.values(stream)
    if kind == "delimited":
        return delimited.read_rows(stream, columns)
    if kind == "plain":
        texts = plain.read(stream, reading.text_documents)
        return ((line, {columns[0]: text}) for line, text in texts)
    reader = tf_example.read_tfrecord if kind == "tfrecord" else tf_example.read_array_record
    return reader(stream, None)
