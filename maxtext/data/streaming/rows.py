"""One streamed source as a data set."""

import collections
import functools
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from maxtext.data.batch import pack_chains
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.sources import Source
from maxtext.data.streaming.listing import Listing
from maxtext.data.streaming.order import Bookmark, Order
from maxtext.data.streaming.pieces import Pieces
from maxtext.data.streaming.window import Window
from maxtext.errors import UserError


class StreamedRows:
    """A table of rows that is built a window at a time, one window ahead of its reader.

    Attributes:
      count: `math.inf` until the end has been reached.
      first: the window that it starts with.
      counts: those of the windows that were reached, summed.
    """

    def __init__(
        self,
        source: Source,
        listing: Listing,
        pieces: Pieces,
        layout: RowLayout,
        lanes: int,
        epochs: int,
    ) -> None:
        self.source, self.listing, self._pieces, self._layout = source, listing, pieces, layout
        self.pack = functools.partial(pack_chains, is_causal=not layout.packing)
        self.count, self.counts = math.inf, collections.Counter[str]()
        seed, units = layout.shuffle_seed, len(pieces.units)
        self._order = Order(units, 1 if seed is None else min(lanes, units), epochs, seed)
        self._windows = collections.deque[Window]()
        self.first = self._next = self._order.start()
        self._lock = threading.Lock()
        self._builder = ThreadPoolExecutor(1, "window")
        self._building: Future[tuple[Window, Bookmark]] | None = None

    def identity(self) -> dict[str, Any]:
        """See `Dataset.identity`."""
        return self.listing.identity() | {"stream_window": self._order.lanes} | self._layout.keys()

    def go_to(self, bookmark: Bookmark) -> None:
        """Makes a window the first. It must come before any row is asked for."""
        self.first = self._next = bookmark

    def bookmark(self, position: int) -> Bookmark:
        """Returns a window from which this row is reached. It must not have been released."""
        earlier = (own.bookmark for own in reversed(tuple(self._windows)))
        return next((own for own in earlier if own.row <= position), self.first)

    def reach(self, position: int) -> None:
        """Waits until the rows before this one are in memory, or `count` says where they end."""
        while self._next.row < min(position, self.count):
            with self._lock:
                if self._next.row < min(position, self.count):
                    self._add_window()

    def end_of_window(self, index: int) -> float:
        """Returns where the window of a row that was reached ends; infinity past the last."""
        return window.end if (window := self._window_of(index)) else math.inf

    def release(self, position: int) -> None:
        """Frees the windows that end before this row."""
        while len(self._windows) > 1 and self._windows[0].end <= position:
            self._windows.popleft()

    def row(self, index: int) -> list[np.ndarray]:
        """See `Dataset.row`. A row past the end is empty."""
        self.reach(index + 1)
        window = self._window_of(index)
        assert not window or window.bookmark.row <= index, "the row has been released"
        return window.row(index) if window else []

    def close(self) -> None:
        """Stops its threads. A reader that is waiting for a row gets an error."""
        self._pieces.close()
        self._builder.shutdown(cancel_futures=True)

    def _window_of(self, index: int) -> Window | None:
        return next((own for own in tuple(self._windows) if index < own.end), None)

    def _add_window(self) -> None:
        if self._next.epoch >= self._order.epochs:
            self.count = self._next.row
            return
        self._building = self._building or self._builder.submit(self._build, self._next)
        window, following = self._building.result()
        if following.epoch and not following.row:
            skipped = (
                self.counts["empty documents skipped"] + window.counts["empty documents skipped"]
            )
            raise UserError(f"{self.source.name} has no document to train on: {skipped} are empty")
        self._windows.append(window)
        self.counts.update(window.counts)
        self._next, self._building = following, None
        if following.epoch < self._order.epochs:
            self._building = self._builder.submit(self._build, following)

    def _build(self, bookmark: Bookmark) -> tuple[Window, Bookmark]:
        pieces = self._pieces.of_window(bookmark.lanes)
        window = Window(bookmark, list(filter(None, pieces)), self._layout)
        ended = [piece is None or piece.is_last for piece in pieces]
        return window, self._order.after(bookmark, ended, window.rows)
