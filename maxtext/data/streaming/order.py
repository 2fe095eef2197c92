"""The order in which a streamed source is read. All of it is part of the stored format.

The files are grouped into units by their sizes, and each epoch shuffles the units. Several are read
at once, one in each lane, and each from front to back, as most formats allow nothing else. A unit
is read in pieces of about 1 MB, and a window is the next piece of every lane. When a unit ends, the
next one takes its lane.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.data import shuffle

VERSION = 1
UNIT_BYTES = 2**22  # A unit of files is closed once it has this size.
PIECE_SIZE = 2**20  # A piece is closed once it has this many characters or token ids.
_OF_UNITS, OF_DOCUMENTS, OF_ROWS = 3, 4, 5  # They tell the uses of the seed apart.


class Lane(NamedTuple):
    """The piece that one lane of a window reads: a unit's number, and the piece's in that unit."""

    unit: int
    piece: int


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """Where a window starts. It is all that is needed to go on from there.

    Attributes:
      epoch: that of the window.
      units_begun: in this epoch, those in the lanes among them.
      lanes: None for one that has no unit left.
      row: the number of the window's first row, over all epochs.
    """

    epoch: int
    units_begun: int
    lanes: tuple[Lane | None, ...]
    row: int

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Bookmark":
        """Returns the bookmark that `dataclasses.asdict` made these fields of."""
        lanes = tuple(own and Lane(*own) for own in fields["lanes"])
        return cls(fields["epoch"], fields["units_begun"], lanes, fields["row"])


@dataclasses.dataclass(frozen=True)
class Order:
    """Says which window follows which. Without a seed, the units keep their own order."""

    units: int
    lanes: int
    epochs: int
    seed: int | None

    def start(self, epoch: int = 0, row: int = 0) -> Bookmark:
        """Returns the first window of an epoch."""
        first = _of_epoch(self.units, self.seed, epoch, _OF_UNITS)[: self.lanes].tolist()
        return Bookmark(epoch, len(first), tuple(Lane(unit, 0) for unit in first), row)

    def after(self, window: Bookmark, ended: Sequence[bool], rows: int) -> Bookmark:
        """Returns the window after one with so many rows. `ended`: which lanes' units ended."""
        units, begun = _of_epoch(self.units, self.seed, window.epoch, _OF_UNITS), window.units_begun
        lanes: list[Lane | None] = []
        for lane, has_ended in zip(window.lanes, ended, strict=True):
            if lane and not has_ended:
                lanes.append(Lane(lane.unit, lane.piece + 1))
            elif begun < self.units:
                lanes.append(Lane(int(units[begun]), 0))
                begun += 1
            else:
                lanes.append(None)
        if not any(lanes):
            return self.start(window.epoch + 1, window.row + rows)
        return Bookmark(window.epoch, begun, tuple(lanes), window.row + rows)


def shuffled(count: int, seed: int | None, number: int, purpose: int) -> np.ndarray:
    """Returns `arange(count)` in the order of an epoch or window; without a seed, as it is."""
    if seed is None:
        return np.arange(count)
    return shuffle.permutation(count, shuffle.make_key(seed, number, purpose))


_of_epoch = functools.lru_cache(64)(shuffled)  # Every window of an epoch asks for its units.
