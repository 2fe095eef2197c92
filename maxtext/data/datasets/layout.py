"""How documents or examples are laid out in rows, and the order of the rows."""

import dataclasses
from typing import Any

import numpy as np

from maxtext.data import shuffle


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """The settings that turn a token cache into rows of `length` slots."""

    length: int
    packing: bool = True
    truncate: bool = False
    shuffle_seed: int | None = None  # None: the files' own order.

    def keys(self) -> dict[str, Any]:
        """Returns the settings under their config keys, for a data set's identity."""
        return {
            "max_target_length": self.length,
            "packing": self.packing,
            "use_truncation": self.truncate,
            "data_shuffle_seed": self.shuffle_seed,
        }

    def shuffled(self, index: int, rows_per_epoch: int) -> tuple[int, int]:
        """Returns the epoch of the run's row `index`, and which of that epoch's rows it is."""
        epoch, index = divmod(index, rows_per_epoch)
        if (seed := self.shuffle_seed) is None:
            return epoch, index
        return epoch, shuffle.permute(index, rows_per_epoch, shuffle.make_key(seed, epoch, 1))

    def slots(self, lengths: np.ndarray) -> np.ndarray:
        """Returns how many targets each document gives, [documents], from their lengths."""
        slots = lengths.astype(np.int64) - 1
        return np.minimum(slots, self.length) if self.truncate else slots

    def spans(self, slots: Any) -> Any:
        """Returns how many slots of the stream documents take. Without packing, whole rows."""
        return slots if self.packing else -(-slots // self.length) * self.length
