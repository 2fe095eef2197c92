"""Checksums of arrays. Orbax's files have none, so a flipped bit would load unseen.

An accelerator takes them itself, so that a save does not wait for a second copy of the state on the
host. On a CPU, NumPy reads the arrays where they lie, five times as fast as XLA does. No checksum
depends on that, or on the mesh. Every process must call these functions.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.runtime import cluster


class Checksums(NamedTuple):
    """Two sums of an array's bits, modulo 2^32.

    Attributes:
      plain: ignores order, so it is the same for any stacking of layers, and blind to swaps.
      ordered: weights every element by its place, so it also changes if rows, layers or shards
        are swapped. docs/formats.md has the formula.
    """

    plain: int
    ordered: int


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, Checksums]:
    """Returns the checksums of each array."""
    names = sorted(arrays)
    take = _with_numpy if all(map(is_on_cpus, arrays.values())) else _on_devices
    sums = take([arrays[name] for name in names])
    return {name: Checksums(*pair.tolist()) for name, pair in zip(names, sums, strict=True)}


def checksum(tree: Any) -> int:
    """Returns the sum of the plain checksums of a tree's arrays, modulo 2^32."""
    leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(tree))}
    return sum(own.plain for own in checksums(leaves).values()) % 2**32


def is_on_cpus(array: jax.Array) -> bool:
    """Returns whether the array's devices are CPUs."""
    device: Any = next(iter(array.devices()))
    return device.platform == "cpu"


def _on_devices(arrays: Sequence[jax.Array]) -> np.ndarray:
    """Returns uint32 [arrays, 2]. Only those numbers leave the devices.

    Each array is waited for, so only one that is offloaded is on a device at a time.
    """
    with jax.set_mesh(None):  # Each array brings its own.
        return np.array([np.asarray(device_sums(array).block_until_ready()) for array in arrays])


@jax.jit
def device_sums(array: jax.Array) -> jax.Array:
    """Returns the fields of `Checksums` as uint32 [2]. It compiles once for each kind of array."""
    array = jax.device_put(array, jax.memory.Space.Device)
    if array.dtype != jnp.bool:
        array = jax.lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
    weighted = bits = array.astype(jnp.uint32)
    for axis, length in enumerate(bits.shape):
        weights = _weights(axis, jnp.arange(length, dtype=jnp.uint32))
        weighted *= jax.lax.broadcast_in_dim(weights, bits.shape, [axis])
    return jnp.stack([bits.sum(dtype=jnp.uint32), weighted.sum(dtype=jnp.uint32)])


def _with_numpy(arrays: Sequence[jax.Array]) -> np.ndarray:
    """Returns uint32 [arrays, 2]. Each process sums its own shards, without their replicas."""
    sums = np.zeros((len(arrays), 2), np.uint32)
    for own, array in zip(sums, arrays, strict=True):
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                own += _shard_sums(np.asarray(shard.data), shard.index)
    return cluster.gather(*sums.ravel()).sum(0, dtype=np.uint32).reshape(sums.shape)


def _shard_sums(values: np.ndarray, index: Sequence[slice]) -> np.ndarray:
    weighted = bits = values.view(f"u{values.itemsize}")
    for axis in reversed(range(bits.ndim)):
        start = index[axis].start or 0
        weights = _weights(axis, np.arange(start, start + bits.shape[axis], dtype=np.uint32))
        weighted = np.einsum("...i,i->...", weighted, weights, dtype=np.uint32, casting="unsafe")
    return np.array([bits.sum(dtype=np.uint32), weighted], np.uint32)


def _weights(axis: int, indices: Any) -> Any:
    """Returns a pseudo-random number for each index. They are odd, so no flipped bit is lost."""
    numbers = indices + np.uint32((axis + 1) << 24)
    for multiplier in 0x85EBCA6B, 0xC2B2AE35:
        numbers = (numbers ^ (numbers >> 16)) * np.uint32(multiplier)
    return (numbers ^ (numbers >> 16)) | 1
