"""Builds the rows of one window: its documents are shuffled, concatenated and cut to length."""

from collections.abc import Sequence

import numpy as np

from maxtext.data.datasets.layout import RowLayout
from maxtext.data.streaming import order
from maxtext.data.streaming.piece_cache import Piece


class Window:
    """Holds a window's tokens in memory. Its last row is filled with padding.

    Attributes:
      bookmark: where it starts.
      rows: their number.
      counts: of its documents and tokens, and of what it leaves out, by their labels in the log.
    """

    def __init__(
        self, bookmark: order.Bookmark, pieces: Sequence[Piece], layout: RowLayout
    ) -> None:
        self.bookmark, self._layout = bookmark, layout
        self._tokens = np.concatenate([piece.tokens for piece in pieces])
        lengths = np.concatenate([piece.lengths for piece in pieces], dtype=np.int64)
        documents = self._shuffled(len(lengths), order.OF_DOCUMENTS)
        self._first_token = (np.cumsum(lengths) - lengths)[documents]
        self._slots = layout.slots(lengths)[documents]
        spans = layout.spans(self._slots)
        self._starts = np.cumsum(spans) - spans
        self.rows = -(-int(spans.sum()) // layout.length)
        self._rows = self._shuffled(self.rows, order.OF_ROWS)
        cut = len(self._tokens) - len(lengths) - int(self._slots.sum())
        self.counts = {
            "documents": len(lengths),
            "tokens": len(self._tokens),
            "empty documents skipped": sum(piece.skipped for piece in pieces),
            "tokens cut by use_truncation": cut,
        }

    @property
    def end(self) -> int:
        """The number of the row after its last."""
        return self.bookmark.row + self.rows

    def row(self, index: int) -> list[np.ndarray]:
        """Returns the parts of documents in a row, by its number in the whole stream."""
        start = int(self._rows[index - self.bookmark.row]) * self._layout.length
        stop, chains = start + self._layout.length, []
        first, last = np.searchsorted(self._starts, (start + 1, stop)).tolist()
        for document in range(first - 1, last):
            at, token = int(self._starts[document]), int(self._first_token[document])
            low, high = max(0, start - at), min(int(self._slots[document]), stop - at)
            # n + 1 tokens fill n slots.
            chains.append(self._tokens[token + low : token + high + 1])
        return chains

    def _shuffled(self, count: int, purpose: int) -> np.ndarray:
        return order.shuffled(count, self._layout.shuffle_seed, self.bookmark.row, purpose)
