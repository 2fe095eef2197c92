"""Keeps tokenised pieces in a folder of limited size, for other hosts and for later epochs.

It only saves time: a piece that is missing or damaged is made again.
"""

import collections
import contextlib
import logging
import re
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtext.data.cache import summaries
from maxtext.data.streaming.order import Lane
from maxtext.errors import describe
from maxtext.io import storage

# Hosts are never more than so many windows apart, and those are kept whatever the limit is.
_WINDOWS_APART = 4
_PIECE = re.compile(r"(\d+)-(\d+)\.piece")
log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """Some consecutive documents of a unit, tokenised.

    Attributes:
      tokens: of all of them, end to end, in the narrowest type that holds them.
      lengths: uint32 [documents].
      skipped: documents that were empty, or too short to hold a target.
      is_last: of its unit.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    skipped: int
    is_last: bool

    @classmethod
    def of(cls, documents: Sequence[np.ndarray], skipped: int, is_last: bool) -> "Piece":
        """Returns the piece with these documents of token ids."""
        tokens = np.concatenate([np.zeros(0, np.int32), *documents])
        narrow = tokens.astype(np.min_scalar_type(tokens.max(initial=0)))
        return cls(narrow, np.array(list(map(len, documents)), np.uint32), skipped, is_last)


class PieceCache:
    """One process's access to the folder. Each process evicts only its own share of the pieces.

    Attributes:
      rank: of this process among them.
      sharers: their number.
    """

    def __init__(self, folder: str, limit_bytes: float, rank: int, sharers: int) -> None:
        self.rank, self.sharers = rank, sharers
        self._folder, self._limit = folder, limit_bytes / sharers
        self._lock, self._has_warned, self._windows = threading.Lock(), False, 0
        # This process's files, the oldest first, each with its size and the window that used it.
        self._own = collections.OrderedDict[str, tuple[int, int]]()
        found = [file for file in storage.find(folder) if _PIECE.search(file.path)]
        for file in sorted(found, key=lambda file: file.version):
            if sum(map(int, _PIECE.findall(file.path)[-1])) % sharers == rank:
                self._own[file.path] = file.size, -_WINDOWS_APART
        self._size = sum(size for size, _ in self._own.values())

    def read(self, lane: Lane) -> Piece | None:
        """Returns a piece, or None if it is not there, is damaged, or is out of reach."""
        try:
            stored = summaries.read(path := self._path(lane))
        except OSError as error:
            self.warn(describe(error))
            return None
        if not stored or stored["lane"].tolist() != list(lane):
            return None
        with self._lock:
            if path in self._own:
                self._own[path] = self._own.pop(path)[0], self._windows
        return Piece(
            stored["tokens"], stored["lengths"], int(stored["skipped"]), bool(stored["is_last"])
        )

    def write(self, lane: Lane, piece: Piece) -> None:
        """Stores a piece. If that fails, it warns once, and the run goes on without."""
        if not self._limit and self.sharers == 1:
            return
        arrays = {name: np.asarray(x) for name, x in (piece._asdict() | {"lane": lane}).items()}
        try:
            size = summaries.write(path := self._path(lane), arrays)
        except OSError as error:
            self.warn(describe(error))
            return
        with self._lock:
            self._size += size - self._own.pop(path, (0, 0))[0]
            self._own[path] = size, self._windows

    def end_window(self) -> None:
        """Removes the pieces that were used longest ago, until the rest are within the limit."""
        self._windows += 1
        recent = self._windows - (_WINDOWS_APART if self.sharers > 1 else 0)
        while self._own and self._size > self._limit:
            path, (size, used) = next(iter(self._own.items()))
            if used >= recent:
                return
            with contextlib.suppress(OSError):  # A finished cache may be read-only.
                storage.remove(path)
            del self._own[path]
            self._size -= size

    def warn(self, cause: str) -> None:
        """Logs that the cache does not serve, the first time that it is called."""
        if not self._has_warned:
            level = logging.ERROR if self.rank else logging.WARNING  # Other hosts log only errors.
            log.log(level, f"data_cache_dir: {cause}. The run goes on, and tokenises more")
        self._has_warned = True

    def _path(self, lane: Lane) -> str:
        return f"{self._folder}/{lane.unit:05}-{lane.piece:05}.piece"
