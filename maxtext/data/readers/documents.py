"""Reads any data file as a sequence of documents. The format is detected from the content."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxtext.data.readers import delimited, json_text, plain, tf_example
from maxtext.data.readers.stream import Records, Stream
from maxtext.errors import UserError, shorten

Document = str | np.ndarray  # Text, or token ids.
_ARRAY_RECORD = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_READERS = {
    "array_record": tf_example.read_array_record,
    "tfrecord": tf_example.read_tfrecord,
    "json": json_text.read,
    "delimited": delimited.read,
}


@dataclasses.dataclass(frozen=True)
class Reading:
    """How files are read. Its fields, in this order, are part of a token cache's name."""

    column: str = "text"
    text_documents: str = "file"  # What a document of plain text is: see `plain.read`.
    accepts_text: bool = True
    suffix: str = ""  # If set, it is used in place of each file's extension.


def read(stream: Stream, reading: Reading) -> Iterator[Document | None]:
    """Yields the documents of a file, with None for an empty or null one."""
    for place, value in records(stream, reading, reading.column):
        document = to_document(stream, place, value)
        if isinstance(document, str) and not reading.accepts_text:
            raise stream.error(
                place,
                "this is text, and there is no tokenizer for it. Set tokenizer_path or "
                "tokenizer_type=bytes, and leave tokenize_train_data and tokenize_eval_data on",
            )
        yield document


def records(stream: Stream, reading: Reading, column: str) -> Records:
    """Yields the raw values of one column, using the reader for the file's format."""
    kind = find_format(stream, dataclasses.replace(reading, column=column))
    if kind in ("parquet", "arrow"):
        from maxtext.data.readers import columnar  # Loads PyArrow.

        return (columnar.read_parquet if kind == "parquet" else columnar.read_arrow)(stream, column)
    if kind == "plain":
        return plain.read(stream, reading.text_documents)
    return _READERS[kind](stream, column)


def find_format(stream: Stream, reading: Reading) -> str:
    """Returns "array_record", "tfrecord", "parquet", "arrow", "json", "delimited" or "plain".

    Raises UserError for a Git LFS pointer, or a binary file in another format.
    """
    head, column = stream.head, reading.column
    if head.startswith(LFS_POINTER):
        raise UserError(f"{stream.path} is a Git LFS pointer, not the data; run `git lfs pull`")
    if head.startswith(_ARRAY_RECORD):
        return "array_record"
    if tf_example.is_tfrecord(head) or (head and ".tfrecord" in stream.path.rpartition("/")[2]):
        return "tfrecord"
    if head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "parquet" if head.startswith(b"PAR1") else "arrow"
    # Where the content could also be prose, the name decides.
    start = head.decode(stream.encoding, "ignore")
    suffix = reading.suffix or stream.suffix
    if suffix in ("json", "jsonl", "ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', start):
        return "json"
    if start.strip() and (suffix in ("csv", "tsv") or delimited.starts_with_header(stream, column)):
        return "delimited"
    # Zero bytes, or UTF-16 that was only guessed from them, are far more often numbers than prose.
    if stream.encoding.endswith(("-le", "-be")) or start.count("\0") > 8 + len(start) // 100:
        raise UserError(
            f"{stream.path} is binary, and in no format that we read; unpack it if it is an "
            "archive, or save it as UTF-8 text, JSON Lines or Parquet"
        )
    return "plain"


def to_document(stream: Stream, place: int, value: Any) -> Document | None:
    """Returns a record's value as text or as int32 [tokens], or None if it is empty.

    Raises a UserError that names the place if it is anything else.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        stream.check_text(place, value)
        return value if value and not value.isspace() else None
    if value is None or value == []:
        return None
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        raise stream.error(place, f"expected text or a list of token ids, not {shorten(value)}")
    if min(value) < 0 or max(value) >= 2**31:
        raise stream.error(place, f"token ids must be from 0 to 2^31 - 1, not {shorten(value)}")
    return np.array(value, np.int32)
