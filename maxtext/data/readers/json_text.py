"""Reads JSON Lines, and JSON arrays of any size."""

import json
import re
from typing import Any

from maxtext.data.readers.stream import MAX_RECORD_SIZE, Records, Stream
from maxtext.errors import shorten

_CHUNK_SIZE = 2**20
_TOKEN = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def read(stream: Stream, column: str) -> Records:
    """Yields one field of each object. A bare string or null is yielded as it is."""
    for line, record in values(stream):
        if isinstance(record, dict):
            name = column if column in record else stream.column(line, column, record)
            yield line, record[name]
        elif record is None or isinstance(record, str):
            yield line, record
        else:
            raise stream.error(line, f"expected an object with {column!r}, not {shorten(record)}")


def values(stream: Stream) -> Records:
    """Yields the lines of JSON Lines, the items of an array, or objects that span lines."""
    start = stream.head.decode(stream.encoding, "ignore")
    return _multiline_values(stream) if re.match(r"\s*(\[|\{\s*\n)", start) else _lines(stream)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return f"this is not valid JSON ({getattr(error, 'msg', error)}); mend or remove the record"


def _lines(stream: Stream) -> Records:
    for number, line in enumerate(stream.lines(), 1):
        if line.isspace():
            continue
        try:
            # Files joined by `cat` have a byte-order mark wherever one of them began.
            value = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise stream.error(number, _cause(error)) from None
        yield number, value


def _multiline_values(stream: Stream) -> Records:
    scanner = _Scanner(stream)
    if scanner.peek() != "[":
        while scanner.peek():
            yield scanner.value()
        return
    scanner.take("[")
    while scanner.peek() != "]":
        yield scanner.value()
        if scanner.peek() != "]":
            scanner.take(",")
    scanner.take("]")
    if scanner.peek():
        raise stream.error(scanner.line, "more follows the end of the array")


class _Scanner:
    """Decodes one value at a time from a window on the file; `json.load` would hold all of it."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._file = stream, stream.text()
        self._window, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end of the file."""
        while not (match := _TOKEN.search(self._window, self._at)):
            self._advance(len(self._window))
            if not self._widen():
                return ""
        self._advance(match.start())
        return match[0]

    def take(self, expected: str) -> None:
        """Consumes the next character, which must be `expected`."""
        if (found := self.peek()) != expected:
            what = repr(found) if found else "the end of the file"
            raise self._stream.error(self.line, f"expected {expected!r} in the array, not {what}")
        self._advance(self._at + 1)

    def value(self) -> tuple[int, Any]:
        """Consumes the next JSON value, and returns its first line and the value."""
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
                self._advance(end)
                return line, value
            except json.JSONDecodeError as error:
                # A value that the window cut short fails near the cut, or in an open string.
                cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                error_line = line + self._window.count("\n", self._at, error.pos)
                if not (cut and self._widen()):
                    raise self._stream.error(error_line, _cause(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._stream.error(line, _cause(error)) from None

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Reads more of the file into the window, and returns whether there was more."""
        rest = self._window[self._at :]
        if len(rest) >= MAX_RECORD_SIZE:
            limit = f"a record may have up to {MAX_RECORD_SIZE:,} characters"
            raise self._stream.error(self.line, limit)
        more = self._file.read(max(_CHUNK_SIZE, len(rest)))
        self._window, self._at = rest + more, 0
        return bool(more)
