"""Lays out many sequences as rows of forests, in which a prefix that they share appears once.

In sorted order, the sequences are the paths of their trie, depth first, and each adds only the
tokens that it does not share with the one before. So a row is a run of that order. Only a row's
first sequence repeats a prefix, and rows are made long enough for that to cost little.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtext.data import trees

_TOLERATED_WASTE = 0.04  # Repeated tokens and padding, as a share of the trie.


class Row(NamedTuple):
    """A forest, and where its sequences lie in it.

    Attributes:
      forest: the trie of those sequences.
      slots: the place in the forest of each token of a sequence, by the sequence's index.
    """

    forest: trees.Forest
    slots: dict[int, np.ndarray]


class Trie:
    """The trie of some sequences of tokens, none of them empty.

    Attributes:
      size: its number of tokens.
    """

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        self._sequences = sequences
        # Any order of the tokens will do, so their bytes are compared.
        self._order = sorted(range(len(sequences)), key=lambda i: np.int32(sequences[i]).tobytes())
        ordered = [sequences[index] for index in self._order]
        lengths = np.array([len(tokens) for tokens in ordered])
        neighbours = itertools.pairwise(ordered)
        self._shared = np.array([0, *itertools.starmap(trees.shared_length, neighbours)])
        self._added_before = np.concatenate([[0], np.cumsum(lengths - self._shared)])
        self.size, self._longest = int(self._added_before[-1]), int(lengths.max())

    def row_length(self, usual: int, most: int, multiple: int, rows_at_once: int) -> int:
        """Returns a length of rows that wastes few slots.

        Args:
          usual: the length that suits the device. It is doubled for as long as much is wasted, and
            then lowered as far as it can be without another batch.
          most: the doubling stops here, but a row always holds the longest sequence.
          multiple: divides the result.
          rows_at_once: the rows of a batch. A last batch that is short is filled with padding.
        """

        def batches(length: int) -> int:
            return -(-(len(self._cuts(length)) - 1) // rows_at_once)

        least, limit, slots = self._longest + -self._longest % multiple, usual, {}
        while True:
            lengths = range(least, max(least, limit) + 1, multiple)
            count = batches(lengths[-1])
            length = lengths[bisect.bisect_left(lengths, True, key=lambda n: batches(n) <= count)]
            slots[length] = count * rows_at_once * length
            if slots[length] <= (1 + _TOLERATED_WASTE) * self.size or 2 * limit > most:
                return min(slots, key=slots.__getitem__)
            limit *= 2

    def rows(self, length: int) -> Iterator[Row]:
        """Yields rows of up to `length` tokens. Each sequence is in one of them."""
        for start, stop in itertools.pairwise(self._cuts(length)):
            tokens, parents, slots, path, used = [], [], {}, np.zeros(0, np.int32), 0
            shares = [0, *self._shared[start + 1 : stop]]
            for index, shared in zip(self._order[start:stop], shares, strict=True):
                new = self._sequences[index][shared:]
                added = np.arange(used, used + len(new), dtype=np.int32)
                slots[index] = path = np.concatenate([path[:shared], added])
                tokens.append(new)
                parents.append(np.insert(path, 0, -1)[shared:-1])
                used += len(new)
            arrays = (
                np.concatenate(x, dtype=np.int32, casting="unsafe") for x in (tokens, parents)
            )
            yield Row(trees.forest(*arrays), slots)

    def _cuts(self, length: int) -> list[int]:
        """Returns where in the sorted order each row starts, and where the last one ends."""
        if length < self._longest:
            raise ValueError(f"a sequence of {self._longest} tokens does not fit a row of {length}")
        cuts = [0]
        while (start := cuts[-1]) < len(self._order):
            room = self._added_before[start] + length - self._shared[start]
            cuts.append(int(np.searchsorted(self._added_before, room, "right")) - 1)
        return cuts
