"""Random bits for initial weights and dropout: a hash of a key and each element's index.

`jax.random` would do, but on a CPU each of its draws takes about a second to compile, and its
streams have changed between releases, which would change a resumed run. Everything here is uint32,
in NumPy or in JAX, and broadcasts.
"""

from typing import Any

import numpy as np


def _mix(x: Any) -> Any:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the output."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def fold_in(key: Any, *numbers: Any) -> Any:
    """Returns a new key for each sequence of numbers."""
    for number in numbers:
        unsigned = np.uint32(number) if isinstance(number, int) else number.astype(np.uint32)
        key = _mix(_mix(key + np.uint32(0x9E3779B9)) ^ unsigned)
    return key


def bits(key: Any, index: Any) -> Any:
    """Returns 32 random bits for each index, from the key's stream."""
    # The key goes in twice, so that no stream is a shifted copy of another.
    return _mix(_mix(index + key) ^ key)
