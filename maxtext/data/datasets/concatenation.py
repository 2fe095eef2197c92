"""Several data sets, one after another."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from maxtext.data.dataset import Dataset


class Concatenation:
    """A data set with each row of some others once. Evaluation reads a mixture's sources so."""

    def __init__(self, sources: Sequence[Dataset]) -> None:
        self._sources, self.pack = sources, sources[0].pack
        self._firsts = list(itertools.accumulate((int(own.count) for own in sources), initial=0))
        self.count: float = self._firsts[-1]

    def identity(self) -> dict[str, Any]:
        """Returns each field of the sources' identities as a list."""
        parts = [source.identity() for source in self._sources]
        return {key: [part[key] for part in parts] for key in parts[0]}

    def row(self, index: int) -> list[Any]:
        """Returns the row of the source in which `index` falls."""
        at = bisect.bisect_right(self._firsts, index) - 1
        return self._sources[at].row(index - self._firsts[at])
