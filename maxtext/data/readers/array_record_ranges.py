"""Reads single records of an ArrayRecord file in a bucket, with one request for each.

The library reads only local files. So it is given a sparse copy, which holds just the file's index
and the chunk that is wanted, and it still does all decoding and checking of that chunk. Only where
the chunks lie is worked out here.

The file is a series of Riegeli chunks. Its last block starts with a postscript, which points to
a footer: a description, and then the offset of each chunk of records.
"""

import contextlib
import itertools
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow
from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf import message

from maxtext.data.readers.tf_example import message_class
from maxtext.io import storage

_BLOCK_BYTES, _BLOCK_HEADER_BYTES = 2**16, 24  # A header starts each block, even inside a chunk.
_CHUNK_HEADER = struct.Struct("<8xQ8xc7s8x")  # The size of its data, its type, and its records.
_CODECS = {ord("b"): "brotli", ord("s"): "snappy", ord("z"): "zstd"}
_MAX_FOOTER_BYTES = 2**28
# The postscript and the footer's entries both have their offset first.
_SCHEMA = """
name: "array_record_entry.proto" syntax: "proto2"
message_type { name: "Entry"
  field { name: "offset" number: 1 label: 1 type: TYPE_UINT64 }
  field { name: "records" number: 3 label: 1 type: TYPE_UINT64 } }
"""


class RangeReader:
    """The methods of `ArrayRecordReader` that we use, for any thread.

    Like that class, it raises RuntimeError for a file that is damaged.
    """

    def __init__(self, file: storage.File) -> None:
        self._path = file.path
        try:
            self._read_index(file.size)
        except (ValueError, IndexError, KeyError, struct.error, message.DecodeError) as error:
            raise RuntimeError(f"its index cannot be read: {error}") from None

    def num_records(self) -> int:
        """Returns the number of records in the file."""
        return self._count

    def read(self, indices: Sequence[int]) -> list[bytes]:
        """Returns the records at these indices."""
        chunks = {index // self._records_in_a_chunk for index in indices}
        bounds = [(self._offsets[chunk], self._offsets[chunk + 1]) for chunk in chunks]
        pieces = {start: storage.read(self._path, start, stop) for start, stop in bounds}
        with _sparse_copy(self._tail | pieces) as reader:
            return reader.read(list(indices))

    def _read_index(self, size: int) -> None:
        if size < _BLOCK_BYTES or size % _BLOCK_BYTES:
            raise ValueError("the file is cut short")
        entry = message_class(_SCHEMA, "Entry")
        start, last = max(0, size - 2 * _BLOCK_BYTES), size - _BLOCK_BYTES
        tail = storage.read(self._path, start, size)  # A footer is most often in the last but one.
        footer = entry.FromString(_records(tail[last - start :], last)[0]).offset
        if not 0 < last - footer <= _MAX_FOOTER_BYTES:
            raise ValueError("its footer is out of place")
        if footer < start:
            start, tail = footer, storage.read(self._path, footer, start) + tail
        self._tail = {footer: tail[footer - start :]}
        with _sparse_copy(self._tail) as reader:  # It checks the footer's hashes.
            self._count = reader.num_records()
        chunks = list(map(entry.FromString, _records(self._tail[footer], footer)[1:]))
        self._offsets = [*(chunk.offset for chunk in chunks), footer]
        self._records_in_a_chunk = chunks[0].records if chunks else 1


@contextlib.contextmanager
def _sparse_copy(pieces: Mapping[int, bytes]) -> Iterator[Any]:
    """Yields a reader of a file that has these bytes at their offsets, and holes between them."""
    with tempfile.NamedTemporaryFile() as file:
        for offset, content in pieces.items():
            file.seek(offset)
            file.write(content)
        file.flush()
        reader = ArrayRecordReader(file.name, "readahead_buffer_size:0,max_parallelism:0")
        if not reader.ok():
            reader.close()  # Raises the reason.
        yield reader


def _records(content: bytes, offset: int) -> list[bytes]:
    """Returns the records of the chunk that `content` starts with, at this offset of its file."""
    first = -offset % _BLOCK_BYTES
    blocks = range(first, len(content), _BLOCK_BYTES)
    pieces = (content[at + _BLOCK_HEADER_BYTES : at + _BLOCK_BYTES] for at in blocks)
    chunk = content[:first] + b"".join(pieces)
    size, kind, count = _CHUNK_HEADER.unpack_from(chunk)
    if kind != b"r":
        raise ValueError(f"a chunk has the type {kind!r}")
    data = chunk[_CHUNK_HEADER.size :][:size]
    sizes_bytes, at = _varint(data, 1)
    sizes = _decompressed(data[0], data[at : at + sizes_bytes])
    values, bounds, at = _decompressed(data[0], data[at + sizes_bytes :]), [0], 0
    for _ in range(int.from_bytes(count, "little")):
        size, at = _varint(sizes, at)
        bounds.append(bounds[-1] + size)
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]


def _decompressed(codec: int, content: bytes) -> bytes:
    if not codec:
        return content
    size, at = _varint(content, 0)
    if size > _MAX_FOOTER_BYTES:
        raise ValueError("a chunk is too large")
    try:
        return pyarrow.decompress(content[at:], size, _CODECS[codec], asbytes=True)
    except OSError as error:
        raise ValueError(error) from None


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """Returns the base-128 number at a position, and the position after it."""
    value = shift = 0
    while True:
        byte, at = content[at], at + 1
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value, at
