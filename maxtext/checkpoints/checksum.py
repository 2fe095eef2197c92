"""Checksums of arrays. Orbax's files have none, so a flipped bit would load unseen.

None of them depends on the mesh. Every process must call these functions.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from maxtext.runtime import cluster


def checksum(tree: Any) -> int:
    """Returns the sum of every element's bits, modulo 2^32.

    It ignores order, so it is the same for any stacking of layers, and blind to swapped arrays.
    """
    shards = (bits for leaf in jax.tree.leaves(tree) for _, bits in _own_shards(leaf))
    total = sum(int(bits.sum(dtype=np.uint32)) for bits in shards)
    return int(cluster.gather(total % 2**32).sum(dtype=np.uint32))


def ordered_checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """Returns a checksum of each array, in which every element is weighted by its place.

    So it also changes if rows, layers or shards are swapped. docs/formats.md has the formula.
    """
    names = sorted(arrays)
    own = [sum(_weighted_sum(*shard) for shard in _own_shards(arrays[name])) for name in names]
    totals = cluster.gather(*(total % 2**32 for total in own)).sum(0, dtype=np.uint32)
    return dict(zip(names, totals.tolist(), strict=True))


def _own_shards(array: jax.Array) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields where each shard starts on every axis, and its bits. Replicas are left out."""
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            values = np.asarray(shard.data)
            yield [part.start or 0 for part in shard.index], values.view(f"u{values.itemsize}")


def _weighted_sum(starts: list[int], bits: np.ndarray) -> int:
    """Returns the sum of the elements, each times the weights of its indices, modulo 2^32."""
    for axis in reversed(range(bits.ndim)):
        weights = _weights(axis, starts[axis], bits.shape[axis])
        bits = np.einsum("...i,i->...", bits, weights, dtype=np.uint32, casting="unsafe")
    return int(bits)


def _weights(axis: int, start: int, count: int) -> np.ndarray:
    """Returns a pseudo-random number for each index. They are odd, so no flipped bit is lost."""
    numbers = np.arange(start, start + count, dtype=np.uint32) + np.uint32((axis + 1) << 24)
    for multiplier in 0x85EBCA6B, 0xC2B2AE35:
        numbers = (numbers ^ (numbers >> 16)) * np.uint32(multiplier)
    return (numbers ^ (numbers >> 16)) | 1
