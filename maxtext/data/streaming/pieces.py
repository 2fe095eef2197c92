"""Gets a window's pieces: from the cache, from another host, or by tokenising them."""

import dataclasses
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from maxtext.data.cache.recipe import Recipe
from maxtext.data.streaming import order
from maxtext.data.streaming.order import Lane
from maxtext.data.streaming.piece_cache import Piece, PieceCache
from maxtext.data.streaming.reading import Closed, UnitReader
from maxtext.errors import UserError
from maxtext.io import storage

PATIENCE_SECONDS = 30.0  # Then a host makes a piece that it has been waiting for.
_THREADS = 16  # Most of them wait for a file or a bucket.
_POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class StreamRecipe(Recipe):
    """The recipe of a cache of pieces."""

    @property
    def content(self) -> str:
        return "streamed documents"

    def inputs(self) -> list[Any]:
        return [*super().inputs(), "streamed", order.VERSION, order.UNIT_BYTES, order.PIECE_SIZE]

    def units(self) -> list[list[storage.File]]:
        return self.units_of(order.UNIT_BYTES)


class Pieces:
    """The pieces of one source. One thread at a time may ask for them."""

    def __init__(self, recipe: StreamRecipe, cache: PieceCache, vocab_size: int) -> None:
        self.units = recipe.units()
        self._recipe, self._cache, self._vocab_size = recipe, cache, vocab_size
        self._readers: dict[int, UnitReader] = {}  # By unit.
        self._late: set[int] = set()  # These are not waited for, until a piece of theirs comes.
        self._threads = ThreadPoolExecutor(_THREADS, "pieces")
        self._closed = threading.Event()
        self._tokenising = threading.Lock()  # The library takes all cores for one piece.

    def of_window(self, lanes: Sequence[Lane | None]) -> list[Piece | None]:
        """Returns the piece of each lane. This process makes its own share of them first."""
        owners = {lane: self._owner(i, lane, len(lanes)) for i, lane in enumerate(lanes) if lane}
        own = {lane: owner for lane, owner in owners.items() if owner == self._cache.rank}
        pieces = self._fetch(own)
        pieces |= self._fetch({lane: owner for lane, owner in owners.items() if lane not in own})
        for lane, piece in pieces.items():
            if piece.is_last and lane.unit in self._readers:
                self._readers.pop(lane.unit).close()
            if (greatest := int(piece.tokens.max(initial=0))) >= self._vocab_size:
                files = self.units[lane.unit]
                where = files[0].path + (f" or a file up to {files[-1].path}" if files[1:] else "")
                raise UserError(
                    f"{where} holds token id {greatest}, and vocab_size={self._vocab_size}; set "
                    f"vocab_size={greatest + 1} or more"
                )
        self._cache.end_window()
        return [pieces[lane] if lane else None for lane in lanes]

    def close(self) -> None:
        """Gives up the work in hand, and closes the files."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        for reader in list(self._readers.values()):
            reader.close()

    def _owner(self, place: int, lane: Lane, lanes: int) -> int:
        """Returns the process that makes a piece, by its place among a window's lanes."""
        if lanes >= self._cache.sharers:  # Each keeps to its lanes, and alone reads their files.
            return place % self._cache.sharers
        return (place + lane.piece * lanes) % self._cache.sharers

    def _fetch(self, owners: Mapping[Lane, int]) -> dict[Lane, Piece]:
        deadline = time.monotonic() + PATIENCE_SECONDS

        def fetch(lane: Lane, owner: int) -> Piece:
            while not (piece := self._cache.read(lane)):
                if owner == self._cache.rank or owner in self._late:
                    return self._make(lane)
                if time.monotonic() >= deadline:
                    self._late.add(owner)
                    self._cache.warn(
                        f"a piece of another host has not come in {PATIENCE_SECONDS:g} s"
                    )
                elif self._closed.wait(_POLL_SECONDS):
                    raise Closed
            self._late.discard(owner)
            return piece

        return dict(zip(owners, self._threads.map(fetch, owners, owners.values()), strict=True))

    def _make(self, lane: Lane) -> Piece:
        if lane.unit not in self._readers:
            self._readers[lane.unit] = UnitReader(self._recipe, self.units[lane.unit], self._closed)
        text = self._readers[lane.unit].piece(lane.piece)
        with self._tokenising:
            if self._closed.is_set():
                raise Closed
            documents = [ids for _, ids in self._recipe.tokenised(text.documents)]
        piece = Piece.of(documents, len(text.documents) - len(documents), text.is_last)
        self._cache.write(lane, piece)
        return piece
