"""Rows of whole examples. The plan is part of the stored format: a data position depends on it."""

import bisect
from typing import Any

import numpy as np

from maxtext.data import shuffle, trees
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.datasets import examples
from maxtext.data.datasets.layout import RowLayout

_OPEN_ROWS = 1024


def best_fit(lengths: list[int], room: int) -> np.ndarray:
    """The row of each example in turn: the fullest that can still take it."""
    rows, count = [], 0
    free: list[tuple[int, int]] = []  # Of the open rows, sorted: their room, and their number.
    for length in lengths:
        at = bisect.bisect_left(free, (length, 0))
        left, row = free.pop(at) if at < len(free) else (room, count)
        count += row == count
        rows.append(row)
        bisect.insort(free, (left - length, row))
        del free[: max(0, len(free) - _OPEN_ROWS)]
    return np.array(rows)


class PackedExamples:
    """The examples are packed once, in a shuffled order. Each epoch deals the rows out anew."""

    pack = staticmethod(trees.pack_forests)

    def __init__(self, cache: TokenCache, layout: RowLayout, epochs: int) -> None:
        self.cache, self.layout, self.counts = cache, layout, dict(sorted(cache.counts.items()))
        sizes = cache.read_lengths(0, cache.documents).astype(np.int64)
        self._starts, order = np.concatenate([[0], np.cumsum(sizes)]), np.arange(len(sizes))
        if layout.shuffle_seed is not None:
            order = shuffle.permutation(len(order), shuffle.make_key(layout.shuffle_seed, 0, 0))
        lengths = (sizes[order] // examples.FIELDS).tolist()
        rows = best_fit(lengths, layout.length) if layout.packing else np.arange(len(order))
        self._members = order[np.argsort(rows, kind="stable")]
        self._first_member = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.tokens, self.rows_per_epoch = sum(lengths), len(self._first_member) - 1
        self.count: float = self.rows_per_epoch * epochs

    def describe(self) -> str:
        full = self.tokens / (self.rows_per_epoch * self.layout.length)
        return (
            f"{self.cache.documents:,} examples, {self.tokens:,} tokens, "
            f"{self.rows_per_epoch:,} rows an epoch, {full:.1%} full"
        )

    def identity(self) -> dict[str, Any]:
        return {"examples": self.cache.documents, "tokens": self.cache.digest} | self.layout.keys()

    def row(self, index: int) -> list[trees.Forest]:
        _, index = self.layout.shuffled(index, self.rows_per_epoch)
        members = self._members[slice(*self._first_member[index : index + 2])]
        documents = (self.cache.read_tokens(*self._starts[i : i + 2].tolist()) for i in members)
        return list(map(examples.from_document, documents))
