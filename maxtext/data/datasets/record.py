"""One record of a data file with several columns, as fine-tuning, DPO and RL read it."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from maxtext.data.conversations import cells, layouts
from maxtext.data.readers import records
from maxtext.data.readers.documents import Reading
from maxtext.data.readers.stream import Stream
from maxtext.errors import UserError


@dataclasses.dataclass(frozen=True)
class Record:
    """A record's columns, and where it is: its file, and its line or row there.

    Attributes:
      has_only_text: its file is a CSV or the like, which must spell a list as text.
    """

    path: str
    unit: str
    number: int
    fields: Any
    has_only_text: bool = False

    def row(self, columns: Sequence[str], noted: collections.Counter) -> layouts.Row:
        """Returns the record as a `Row`.

        A CSV can hold token ids only as text, such as "[1, 2]". If all of `columns` that have a
        value are such lists, they are decoded.
        """
        row = layouts.Row(self.fields)
        if not self.has_only_text:
            return row
        spelled = {name: cells.decoded(row.peek(name)) for name in columns if row.peek(name)}
        if not (spelled and all(layouts.is_ids(x) or x == [] for x in spelled.values())):
            return row
        noted["rows whose cells spell lists of numbers, which are read as token ids"] += 1
        return layouts.Row(self.fields | spelled)

    @property
    def place(self) -> str:
        """The file and the line, for messages."""
        return f"{self.path}, {self.unit} {self.number}"

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turns a ValueError about this record into a UserError that names its file and line."""
        try:
            yield
        except ValueError as error:
            raise UserError(f"{self.place}: {error}") from None
        except RecursionError:
            raise UserError(f"{self.place}: it is nested too deeply") from None

    def __len__(self) -> int:
        return len(str(self.fields))


def read_records(stream: Stream, reading: Reading, columns: Sequence[str]) -> Iterator[Record]:
    """Yields the records of one file. A table's header is the line that has one of `columns`."""
    has_only_text = stream.suffix in ("csv", "tsv")
    for number, fields in records.read(stream, reading, columns):
        yield Record(stream.path, stream.unit, number, fields, has_only_text)
