"""Reads TFRecord and ArrayRecord files of tf.Example messages, without TensorFlow."""

import functools
import itertools
import struct
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from maxtext.data.readers.stream import MAX_RECORD_SIZE, Records, Stream

# The protobuf schema of tf.Example. A map is a repeated message of a key and a value.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "Bytes" }
  field { name: "float_list" number: 2 type_name: "Floats" }
  field { name: "int64_list" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "feature" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_RECORDS_AT_A_TIME = 256


@functools.cache
def message_class(schema: str, name: str) -> Any:
    """Returns the protobuf class `name` of a schema: a FileDescriptorProto in text format."""
    parsed = text_format.Parse(schema, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([parsed])[name]


def example_class() -> Any:
    """Returns the protobuf class of tf.Example."""
    return message_class(_SCHEMA, "Example")


def _checksum(data: bytes) -> bytes:
    """Returns TFRecord's masked CRC-32C of the data."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(record: bytes) -> bytes:
    """Returns a record as a TFRecord file stores it, with its length and checksums."""
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def is_tfrecord(head: bytes) -> bool:
    """Returns whether the bytes start with a TFRecord length and its checksum."""
    return _checksum(head[:8]) == head[8:12]


def read_tfrecord(stream: Stream, column: str | None) -> Records:
    """Yields one feature of each record of a TFRecord file, or all. It verifies the checksums."""
    file = stream.binary()
    for number in itertools.count(1):
        if not (header := file.read(12)):
            return
        if not is_tfrecord(header):
            raise stream.error(number, "its length fails its checksum: the file is damaged")
        (length,) = struct.unpack("<Q", header[:8])
        if length > MAX_RECORD_SIZE:
            raise stream.error(number, f"a record may have up to {MAX_RECORD_SIZE:,} bytes")
        record = file.read(length)
        if _checksum(record) != file.read(4):
            raise stream.error(number, "it fails its checksum: the file is cut short or damaged")
        yield number, _feature(stream, number, record, column)


def read_array_record(stream: Stream, column: str | None) -> Records:
    """Yields one feature of each record of an ArrayRecord file, or all of them as a dict."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader, start = ArrayRecordReader(stream.local_path()), 0
    try:
        if not reader.ok():
            reader.close()  # Raises the reason.
        count = reader.num_records()
        for start in range(0, count, _RECORDS_AT_A_TIME):
            stop = min(count, start + _RECORDS_AT_A_TIME)
            stream.records_done = stop / count
            for number, record in enumerate(reader.read(start, stop), start + 1):
                yield number, _feature(stream, number, record, column)
    except RuntimeError as error:
        raise stream.error(start + 1, f"the file is damaged from about here: {error}") from None


def _feature(stream: Stream, number: int, record: bytes, column: str | None) -> Any:
    try:
        entries = example_class().FromString(record).features.feature
    except message.DecodeError:
        raise stream.error(number, "it is not a tf.Example message") from None
    features = {entry.key: entry.value for entry in entries}
    if column is None:
        return {name: _as_text(_value(feature)) for name, feature in features.items()}
    return _value(features[stream.column(number, column, features)])


def _value(feature: Any) -> Any:
    if len(feature.bytes_list.value) == 1:
        return feature.bytes_list.value[0]
    return [*feature.int64_list.value, *feature.float_list.value, *feature.bytes_list.value]


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
