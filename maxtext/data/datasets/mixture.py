"""A weighted mixture of data sets."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from maxtext.data.dataset import Dataset


class Mixture:
    """A data set that interleaves the rows of others evenly by weight.

    It ends where the first of its sources would run out.
    """

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float]) -> None:
        self._sources, self.pack = sources, sources[0].pack
        exact = [Fraction(str(weight)) for weight in weights]
        self._weights = [weight / sum(exact) for weight in exact]
        # Each source takes its share of the rows that those before it left over.
        self._shares = [weight / sum(exact[i:]) for i, weight in enumerate(exact)]
        self._count = functools.lru_cache(1)(self._count_of)  # The loader asks for every row.

    @property
    def count(self) -> float:
        """See `Dataset.count`. A streamed source's own is known only once it has ended."""
        return self._count(*(source.count for source in self._sources))

    def _count_of(self, *counts: float) -> float:
        count = math.inf
        for own, share in reversed(list(zip(counts, self._shares, strict=True))):
            # The greatest n with floor(n * share) rows here and the rest among the later ones.
            if count < math.inf:
                count = math.floor(Fraction(count) / (1 - share))
            if own < math.inf:
                count = min(count, math.ceil((Fraction(own) + 1) / share) - 1)
        return count

    def positions(self, position: int) -> list[int]:
        """Returns how many of the rows before this one each source gives."""
        taken = []
        for share in self._shares:
            taken.append(math.floor(position * share))
            position -= taken[-1]
        return taken

    def identity(self) -> dict[str, Any]:
        """Returns the weights, and each field of the sources' identities as a list."""
        parts = [source.identity() for source in self._sources]
        merged = {key: [part[key] for part in parts] for key in parts[0]}
        return merged | {"weights": list(map(str, self._weights))}

    def row(self, index: int) -> list[Any]:
        """Returns the row of whichever source has its turn at `index`."""
        for source, share in zip(self._sources, self._shares, strict=True):
            taken = math.floor(index * share)
            if math.floor((index + 1) * share) > taken:
                return source.row(taken)
            index -= taken
        raise AssertionError("the last share is 1")
