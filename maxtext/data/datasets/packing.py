"""Rows of whole examples, for fine-tuning.

The packing is part of the stored format, as a saved data position depends on it.
"""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxtext.data import shuffle, trees
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.datasets import example_index, example_summary, examples, notes
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.split import Side
from maxtext.io import concurrency

_OPEN_ROWS = 1024
_LENGTHS_AT_A_TIME = 2**18


def best_fit(lengths: list[int], room: int) -> np.ndarray:
    """Returns the row of each example, [examples], by best-fit bin packing.

    Each example in turn goes to the fullest row of `room` slots that can still take it.
    """
    rows, count = [], 0
    free: list[tuple[int, int]] = []  # The free slots and the index of each open row, sorted.
    for length in lengths:
        at = bisect.bisect_left(free, (length, 0))
        left, row = free.pop(at) if at < len(free) else (room, count)
        if row == count:
            count += 1
        rows.append(row)
        bisect.insort(free, (left - length, row))
        del free[: max(0, len(free) - _OPEN_ROWS)]
    return np.array(rows, np.int64)


class PackedExamples:
    """A data set of examples, packed once in a shuffled order. Each epoch reshuffles the rows.

    With a `side`, which needs the cache's `index`, it has only the examples on that side.

    Attributes:
      items: the number of its examples.
    """

    pack = staticmethod(trees.pack_forests)

    def __init__(
        self,
        cache: TokenCache,
        layout: RowLayout,
        epochs: int,
        index: TokenCache | None = None,
        side: Side | None = None,
    ) -> None:
        self.cache, self.layout, self.index, self.side = cache, layout, index, side
        self.counts, self.notes = notes.separate(cache.counts)
        sizes = np.concatenate([*cache.all_lengths(_LENGTHS_AT_A_TIME)], dtype=np.int64)
        self._starts, order = np.concatenate([[0], np.cumsum(sizes)]), np.arange(len(sizes))
        entries = example_index.read(index) if index else None
        if side and entries is not None:
            is_ours, is_kept = side.holds(entries["hash"]), entries["kept_length"] > 0
            self._hash_sum = int(entries["hash"][is_kept].sum(dtype=np.uint64))
            order, entries = order[is_ours[is_kept]], entries[is_ours]
        if (seed := layout.shuffle_seed) is not None:
            order = order[shuffle.permutation(len(order), shuffle.make_key(seed, 0, 0))]
        lengths = (sizes[order] // examples.FIELDS).tolist()
        rows = best_fit(lengths, layout.length) if layout.packing else np.arange(len(order))
        self._members = order[np.argsort(rows, kind="stable")]
        self._first_member = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.tokens, self.rows_per_epoch = sum(lengths), len(self._first_member) - 1
        self.count: float = self.rows_per_epoch * epochs
        self.items, count = len(order), self.rows_per_epoch
        if entries is None:
            self.summary = example_summary.of_counts(self.counts, lengths, count)
        else:
            self.summary = example_summary.of_entries(
                entries, layout.length, layout.truncate, count
            )
            self.counts = self.summary.counts()

    def describe(self) -> str:
        """Returns the sizes and how full the rows are, for the log."""
        full = self.tokens / (self.rows_per_epoch * self.layout.length)
        return (
            f"{self.items:,} examples, {self.tokens:,} tokens, "
            f"{self.rows_per_epoch:,} rows an epoch, {full:.1%} full"
        )

    def identity(self) -> dict[str, Any]:
        """Returns what the rows depend on: the examples' tokens, the layout and any split."""
        whole = {"examples": self.cache.documents, "tokens": self.cache.digest} | self.layout.keys()
        return self.side.identity(whole, self._hash_sum) if self.side else whole

    def all_lengths(self) -> Iterator[np.ndarray]:
        """Yields the lengths of its examples, in tokens."""
        yield np.diff(self._starts)[self._members] // examples.FIELDS

    def row(self, index: int) -> list[trees.Forest]:
        """Returns the examples of one row."""
        _, index = self.layout.shuffled(index, self.rows_per_epoch)
        members = self._members[slice(*self._first_member[index : index + 2])]
        return concurrency.each(self._example, members)

    def _example(self, index: int) -> trees.Forest:
        start, stop = self._starts[index : index + 2].tolist()
        return examples.from_document(self.cache.read_tokens(start, stop))
