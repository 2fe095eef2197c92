"""Holds out a share of the documents or examples, by a seeded hash of each one's content.

Which side an item is on depends on nothing else, so duplicates fall together, and an item stays
where it is when others are added, moved or removed. A larger fraction holds out all that a smaller
one does. The rule is part of the stored format, as a saved data position depends on it.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from maxtext.data import shuffle

_PURPOSE = 2  # Tells this use of the seed from the shuffles'.


@dataclasses.dataclass(frozen=True)
class Side:
    """One side of a split into training and evaluation data: the held-out items, or the rest."""

    fraction: float
    seed: int
    is_held_out: bool = False

    def holds(self, hashes: Any) -> Any:
        """Returns whether an item is on this side, from its `content_hash`; or each of an array."""
        wide = hashes if isinstance(hashes, int) else hashes.astype(np.uint64)
        draws = shuffle.mix(wide ^ shuffle.make_key(self.seed, 0, _PURPOSE))
        return (draws < math.floor(self.fraction * 2**64)) == self.is_held_out

    @property
    def name(self) -> str:
        """A name that differs between any two sides."""
        return f"{'eval' if self.is_held_out else 'train'}_{self.fraction!r}_{self.seed}"

    def identity(self, whole: dict[str, Any], hash_sum: int) -> dict[str, Any]:
        """Returns this side's identity, from that of all the data and the sum of its hashes."""
        own: dict[str, Any] = {"contents": hash_sum, "eval_fraction": self.fraction}
        if whole["data_shuffle_seed"] is None:  # The rows are not shuffled.
            own["split_seed"] = self.seed
        if self.is_held_out:  # Reports tell by it whether two runs were evaluated alike.
            own["tokens"] = f"{whole['tokens']}_{self.name}"
        return whole | own


def split_of(identity: dict[str, Any]) -> tuple[float, int] | None:
    """Returns the fraction and seed in a data set's or a mixture's identity; None without them."""
    if "eval_fraction" not in identity:
        return None
    values = identity["eval_fraction"], identity.get("split_seed", identity["data_shuffle_seed"])
    fraction, seed = (value[0] if isinstance(value, list) else value for value in values)
    return fraction, seed
