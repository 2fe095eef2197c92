"""The host's account of the states that finished answers leave, for requests that continue them.

Pages can be shared up to any full page, but a layer's state holds for one length alone. So an
engine whose answers fork copies the row of an answer that pauses, and its last, partial page.
"""

from collections.abc import Sequence
from typing import NamedTuple

from maxtext.inference.capacity import Capacity


class Place(NamedTuple):
    """A row and a page of the cache that no answer is given."""

    row: int
    page: int


class KeptStates:
    """Which tokens each place holds the state of. When all are taken, the oldest state goes."""

    def __init__(self, capacity: Capacity) -> None:
        numbers = range(capacity.kept_states)
        self._free = [Place(capacity.spare_row + 1 + i, capacity.pages + i) for i in numbers]
        self._tokens: dict[Place, tuple[int, ...]] = {}  # The oldest first.

    def keep(self, tokens: Sequence[int]) -> Place | None:
        """Returns the place to copy the state after these tokens to; None if none is kept."""
        place = self._free.pop() if self._free else next(iter(self._tokens), None)
        if place:
            self._tokens.pop(place, None)
            self._tokens[place] = tuple(tokens)
        return place

    def find(self, tokens: Sequence[int]) -> tuple[Place, int] | None:
        """Returns the place of the longest start of the tokens that is kept, and its length."""
        found = [(at, len(own)) for at, own in self._tokens.items() if self._starts(at, tokens)]
        return max(found, key=lambda start: start[1], default=None)

    def forget(self, place: Place, unless_it_starts: Sequence[int]) -> None:
        """Frees a place whose state has been used, unless these tokens will need it too."""
        if not self._starts(place, unless_it_starts):
            del self._tokens[place]
            self._free.append(place)

    def _starts(self, place: Place, tokens: Sequence[int]) -> bool:
        return self._tokens[place] == tuple(tokens[: len(self._tokens[place])])
