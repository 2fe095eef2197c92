"""Counts the ways in which rows are changed or dropped on their way to the model, for the log.

Each kind, such as "blank answers", is a note. Notes are stored among a token cache's counts.

A note's count is stored under its label, a line break, and the place of the first row that it is
about. A cache adds its parts' counts up in order, so the first place of all stays the first.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

MAX_LABELS = 64  # In one part. Labels may quote a row, so there could be any number.
_OTHERS = "further things that do not reach the model as they are"


class Note(NamedTuple):
    """How often something happened, and the file and line where it first did."""

    label: str
    times: int
    place: str

    def __str__(self) -> str:
        return f"{self.label}: {self.times:,}, first in {self.place}"


def add(counts: collections.Counter, notes: Mapping[str, int], place: str) -> None:
    """Adds one row's notes to a part's counts."""
    for label, times in notes.items():
        if times:
            label = " ".join(label.split())
            keys = {key.partition("\n")[0]: key for key in counts}
            label = label if label in keys or len(keys) < MAX_LABELS else _OTHERS
            counts[keys.get(label, f"{label}\n{place}")] += times


def separate(counts: Mapping[str, int]) -> tuple[dict[str, int], list[Note]]:
    """Returns a cache's plain counts, sorted by label, and its notes."""
    notes: dict[str, Note] = {}
    for key, times in counts.items():
        label, _, place = key.partition("\n")
        if place:
            first = notes.get(label, Note(label, 0, place))
            notes[label] = first._replace(times=first.times + times)
    plain = {label: counts[label] for label in sorted(counts) if "\n" not in label}
    return plain, list(notes.values())
