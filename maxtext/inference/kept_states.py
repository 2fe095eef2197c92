"""The host's account of the states that finished answers leave, for requests that continue them.

Pages can be shared up to any full page, but a layer's state holds for one length alone. So an
engine whose answers fork keeps a copy of each finished answer's row, and of its last, partial page.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from maxtext.inference.capacity import Capacity


class Place(NamedTuple):
    """A row and a page of the cache that no answer is given."""

    row: int
    page: int


class KeptStates:
    """Which tokens each place holds the state of. The one that was used longest ago goes first."""

    def __init__(self, capacity: Capacity) -> None:
        self._tokens = collections.OrderedDict[Place, tuple[int, ...]](
            (Place(capacity.spare_row + 1 + i, capacity.pages + i), ())
            for i in range(capacity.kept_states)
        )

    def keep(self, tokens: Sequence[int]) -> Place | None:
        """Returns the place to copy the state after these tokens to; None if none is kept."""
        if (place := next(iter(self._tokens), None)) is not None:
            self._tokens[place] = tuple(tokens)
            self._tokens.move_to_end(place)
        return place

    def find(self, tokens: Sequence[int]) -> tuple[Place, int] | None:
        """Returns the place of the longest start of the tokens that is kept, and its length."""
        starts = [
            (place, len(kept))
            for place, kept in self._tokens.items()
            if kept and kept == tuple(tokens[: len(kept)])
        ]
        if found := max(starts, key=lambda start: start[1], default=None):
            self._tokens.move_to_end(found[0])
        return found
