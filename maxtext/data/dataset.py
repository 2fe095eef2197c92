"""The protocol of a data set: all that the loader and the runner ask of a job's data."""

from collections.abc import Sequence
from typing import Any, Protocol

from maxtext.data.batch import Batch


class Dataset(Protocol):
    """A table of rows, in which row r is a pure function of the data, the seed and r.

    It is never an iterator with state, so a run's position in its data is one number, whatever
    the number of hosts or threads.
    """

    @property
    def count(self) -> float:
        """The number of rows in all epochs together; `math.inf` if they never end."""
        ...

    def row(self, index: int) -> list[Any]:
        """Returns the documents or trees of one row. It is called from several threads.

        It should make any requests to a bucket through `io.concurrency.each`.
        """
        ...

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        """Returns a batch of [len(rows), length] on the host. An empty row becomes padding.

        The step is compiled for the fields of `pack([], length)`. `maxtext plan` calls nothing
        else, so a data set that is slow to open should answer that call without opening.
        """
        ...

    def identity(self) -> dict[str, Any]:
        """Returns all that the rows depend on, as JSON. A run resumes only while it is equal."""
        ...
