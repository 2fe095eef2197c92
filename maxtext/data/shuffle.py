"""Seeded hashes and permutations.

They are implemented here because a saved data position depends on every bit of them, and no library
promises to keep its own the same from one release to the next.
"""

from typing import Any

import numpy as np

_MASK = 2**64 - 1
_ROUNDS = 6


def mix(x: Any) -> Any:
    """Returns SplitMix64's hash, a bijection on 64 bits, of an int or an array of uint64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def make_key(*numbers: int) -> int:
    """Returns a 64-bit seed that is a hash of the numbers, in their order."""
    key = 0
    for number in numbers:
        key = mix(key ^ number & _MASK)
    return key


def permutation(count: int, key: int) -> np.ndarray:
    """Returns a shuffled `arange(count)`, [count]. It is not the order of `permute`."""
    return np.argsort(mix(np.arange(count, dtype=np.uint64) ^ np.uint64(key)))


def permute(index: int, count: int, key: int) -> int:
    """Returns entry `index` of a permutation of range(count), in constant time and memory.

    A Feistel network permutes the next power of four, and is applied again while the result is too
    large (cycle walking).
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(_ROUNDS):
            left, right = right, left ^ mix(key ^ right ^ round_ << 56) & low
        index = left << half | right
        if index < count:
            return index
