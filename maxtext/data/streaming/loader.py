"""Loads streamed rows. Before a step, the hosts check together that all can read its rows."""

import dataclasses
import math
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, Protocol

from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.data.loader import Loader
from maxtext.data.streaming.order import Bookmark
from maxtext.data.streaming.rows import StreamedRows
from maxtext.errors import SharedError, UserError
from maxtext.runtime import cluster


class Streamed(Dataset, Protocol):
    """A data set of one or more streamed sources."""

    def positions(self, position: int) -> dict[StreamedRows, int]:
        """Returns each source, with the rows that it gives before this one of the data set."""
        ...


@dataclasses.dataclass(frozen=True)
class StreamLoader(Loader):
    """Reads batches in order, from the start or from a bookmark.

    Every process must call `batches` and `batches_left` alike, from its main thread.
    """

    rows: Streamed
    # For each source: all processes are known to have the rows before this one.
    _agreed: dict[StreamedRows, float] = dataclasses.field(default_factory=dict, init=False)

    def bookmarks(self, position: int) -> list[dict[str, Any]]:
        marks = (rows.bookmark(at) for rows, at in self.rows.positions(position).items())
        return list(map(dataclasses.asdict, marks))

    def go_to(self, bookmarks: list[dict[str, Any]]) -> None:
        for rows, fields in zip(self.rows.positions(0), bookmarks, strict=True):
            rows.go_to(Bookmark.from_json(fields))

    def changed_files(self, identity: Mapping[str, Any]) -> str:
        files = identity.get("files", [])
        pairs = zip(
            self.rows.positions(0), [files] if isinstance(files, str) else files, strict=False
        )
        return "; ".join(filter(None, (rows.listing.changes(own) for rows, own in pairs)))

    def batches_left(self, position: int) -> float:
        """Returns `math.inf` while any row is left, as their number is not known."""
        self._reach_together(position + 1)
        return math.inf if position < self.rows.count else 0

    def batches(self, position: int, count: int) -> Generator[Batch, None, None]:
        with closing(super().batches(position, count)) as batches:
            try:
                for first in range(position, position + count * self.batch_size, self.batch_size):
                    # One row more, so that the step knows whether it is the last.
                    self._reach_together(first + self.batch_size + 1)
                    # The step before may still be saved.
                    for rows, at in self.rows.positions(first).items():
                        rows.release(at)
                    yield next(batches)
            finally:  # Or the loader would wait for its threads, which wait for windows.
                for rows in self.rows.positions(0):
                    rows.close()

    def _row(self, index: int) -> list[Any]:
        for rows, at in self.rows.positions(index + 1).items():  # Any of them may end a mixture.
            rows.reach(at)
        return super()._row(index)

    def _reach_together(self, position: int) -> None:
        """Waits for the rows before this one. If any process fails, all raise SharedError.

        So they can still save. They meet only when a new window is needed.
        """
        for rows, at in self.rows.positions(position).items():
            if at <= self._agreed.get(rows, rows.first.row):
                continue
            failure = ""
            try:
                rows.reach(at)
            except UserError as error:
                failure = str(error)
            if (failed := cluster.gather(bool(failure))).any():
                other = f"process {failed.argmax()} cannot read {rows.source.name}"
                raise SharedError(failure or other)
            self._agreed[rows] = rows.end_of_window(at - 1)
