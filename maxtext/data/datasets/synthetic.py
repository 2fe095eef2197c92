"""Random token ids, for benchmarks and smoke tests."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from maxtext.data import shuffle
from maxtext.data.batch import pack_chains


@dataclasses.dataclass
class Synthetic:
    """A data set of uniform random token ids. As in MaxText, every step gets the same batch."""

    batch_size: int
    length: int
    vocab_size: int
    seed: int
    count: float = math.inf
    pack = staticmethod(functools.partial(pack_chains, is_causal=True))

    def identity(self) -> dict[str, Any]:
        """Returns a constant, so that a run on synthetic data can always resume."""
        return {"tokenizer": None, "dataset_type": "synthetic"}

    def row(self, index: int) -> list[np.ndarray]:
        """Returns one chain of token ids, [length + 1]."""
        key = np.uint64(shuffle.make_key(self.seed, index % self.batch_size))
        return [shuffle.mix(np.arange(self.length + 1, dtype=np.uint64) ^ key) % self.vocab_size]
