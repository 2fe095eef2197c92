"""Reads CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from maxtext.data.readers.stream import MAX_RECORD_SIZE, Records, Stream, find_column

TITLE_LINES = 20  # The header must be within this many lines of the start.
_DELIMITERS = ",\t;|"


class Header(NamedTuple):
    """A line that may be a table's header, split at one delimiter."""

    line: int  # From 0.
    delimiter: str
    names: list[str]


def _candidates(stream: Stream) -> list[Header]:
    """Returns each early line split at each delimiter: the widest first, then the earliest."""
    lines = re.split("\r\n|\r|\n", stream.head.decode(stream.encoding, "replace"))[:TITLE_LINES]
    headers = [
        Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
    ]
    return sorted(headers, key=lambda header: -len(header.names))


def _header(stream: Stream, column: str) -> Header | None:
    """Returns the header that names the column, or None if no early line does."""
    candidates = _candidates(stream)
    named = [
        header
        for header in candidates
        if find_column(column, header.names) and not _is_below_a_row(header, candidates)
    ]
    first = min(named, key=lambda header: header.line, default=None)
    if first and sum(map(bool, first.names)) == 1:  # A single column, or a title.
        below = (h for h in named if 0 < h.line - first.line <= 2 and _is_surely_header(h))
        return next(below, first)
    return first


def _is_below_a_row(header: Header, candidates: list[Header]) -> bool:
    """Returns whether the line above has as many cells, which a title would not have.

    Such a line is data that happens to hold the column's name.
    """
    above = [h for h in candidates if (h.line, h.delimiter) == (header.line - 1, header.delimiter)]
    return any(sum(map(bool, h.names)) >= max(2, sum(map(bool, header.names))) for h in above)


def _is_surely_header(header: Header) -> bool:
    names = list(filter(None, header.names))
    return len(names) > 1 and all(re.fullmatch(r"[\w.:/-]+", name) for name in names)


def starts_with_header(stream: Stream, column: str) -> bool:
    """Returns whether the first line is clearly a header that names the column.

    It is strict, as it decides for files not named .csv or .tsv: prose must not pass for a table.
    """
    header = _header(stream, column)
    return header is not None and header.line == 0 and _is_surely_header(header)


def read(stream: Stream, column: str) -> Records:
    """Yields one column of a table: text, or token ids where a cell is a list of them."""
    stream.unit = "line"
    header = _header(stream, column) or _first_line(stream)
    index = header.names.index(
        stream.column(header.line + 1, column, header.names, or_tokens=False)
    )
    for line, cells in _rows(stream, header):
        cell = cells[index]
        is_ids = column != "text" and re.fullmatch(r"\[\d{1,10}(, ?\d{1,10})*\]", cell)
        yield line, list(map(int, cell[1:-1].split(","))) if is_ids else cell


def read_rows(stream: Stream, columns: Sequence[str]) -> Records:
    """Yields each row as a dict of texts. The header is the first line with one of `columns`."""
    found = filter(None, (_header(stream, column) for column in columns))
    header = min(
        found, key=lambda own: (len(own.names) == 1, own.line), default=_first_line(stream)
    )
    # Of columns with one name, the first counts.
    places = {name: header.names.index(name) for name in header.names if name.strip()}
    for line, cells in _rows(stream, header):
        yield line, {name: cells[index] for name, index in places.items()}


def _first_line(stream: Stream) -> Header:
    return min(_candidates(stream), key=lambda header: header.line)


def _rows(stream: Stream, header: Header) -> Records:
    """Yields the cells of each row below the header that is not blank."""
    # The csv module has one limit for the whole process, so it is raised only once a table is read.
    csv.field_size_limit(MAX_RECORD_SIZE)
    lines = stream.lines()
    stream.unit = "line"
    # Nothing separates the cells of a single column, so there a comma is part of the text.
    delimiter = header.delimiter if len(header.names) > 1 else "\x1f"
    width = max((i + 1 for i, name in enumerate(header.names) if name.strip()), default=0)
    # A header typed as "id, text" shows that the space belongs to the delimiter.
    spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    body = itertools.islice(lines, header.line + 1, None)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = header.line + 2 + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise stream.error(line, f"the quotes of this row do not match ({error})") from None
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        if len(cells) < width or any(cells[len(header.names) :]):
            raise stream.error(
                line,
                f"this row has {len(cells)} cells and the header {len(header.names)}; "
                f"a cell that holds {delimiter!r} or a line break needs quotes",
            )
        yield line, cells
