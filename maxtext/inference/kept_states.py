"""Tracks the recurrent states that are saved for later requests which continue an answer.

A key-value cache can be reused up to any full page, but the state of a layer such as a delta net is
valid only for the exact tokens that it has read. So when an answer pauses, to fork into threads,
the engine copies its state and its last, partly filled page to a spare place in the cache. This
file does the bookkeeping of those places, on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

from maxtext.inference.capacity import Capacity


class Place(NamedTuple):
    """A row and a page of the cache that are reserved for one saved state."""

    row: int
    page: int


class KeptStates:
    """Maps each place to the tokens whose state it holds. When full, it evicts the oldest."""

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
        """Returns the place and the length of the tokens' longest prefix with a saved state."""
        found = [(at, len(own)) for at, own in self._tokens.items() if self._starts(at, tokens)]
        return max(found, key=lambda start: start[1], default=None)

    def forget(self, place: Place, unless_it_starts: Sequence[int]) -> None:
        """Frees a place whose state has been used, unless these tokens will need it too."""
        if not self._starts(place, unless_it_starts):
            del self._tokens[place]
            self._free.append(place)

    def _starts(self, place: Place, tokens: Sequence[int]) -> bool:
        return self._tokens[place] == tuple(tokens[: len(self._tokens[place])])
