"""The protocol of a data set: all that the loader and the runner ask of a job's data.

A packaged data set makes its requests to a bucket through `io.concurrency.each`. It answers
`pack([], length)` without opening its files, because `maxtext plan` calls nothing else.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from maxtext.data.batch import Batch


class Dataset(Protocol):
    """The rows that a job trains on. Any object with these four members will do.

    It is a table and not an iterator: row i must be a pure function of i and the data. A run's
    position in its data is then one number, so it resumes exactly on any number of hosts. To
    shuffle or repeat the data, map i to a record yourself.
    """

    @property
    def count(self) -> float:
        """The number of rows in all epochs together, or `math.inf` if they never end."""
        ...

    def row(self, index: int) -> list[Any]:
        """Returns a list of whatever one row holds. It is called from several threads."""
        ...

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        """Returns some of those rows as a batch of NumPy arrays, [len(rows), length].

        An empty list in place of a row must become padding. The step is compiled for the arrays of
        `pack([], length)`, so every batch must have the same ones, with the same trailing shapes.
        `build_forest(rows, length, sequences)` does all of that.
        """
        ...

    def identity(self) -> dict[str, Any]:
        """Returns all that the rows depend on, as JSON. A run resumes only while it is equal."""
        ...
