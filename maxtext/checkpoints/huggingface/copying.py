"""Copies transposed matrices, several times as fast as an assignment in NumPy."""

import numpy as np

# An assignment reads one element from each of thousands of rows in turn, and those rows, a power of
# two apart, push each other out of the cache. So many rows all stay in it.
_STRIP = 8
_SMALL = 2**14  # Elements. Up to here, the cache holds it all.


def copy_into(target: np.ndarray, values: np.ndarray) -> None:
    """Sets an array to values of its shape, which may have another dtype and any strides."""
    if values.size <= _SMALL or values.strides[-1] <= 2 * values.itemsize:
        target[...] = values
        return
    bits = f"u{target.itemsize}"  # NumPy has its quickest loops only for types of its own.
    target, values = target.view(bits), values.astype(target.dtype, copy=False).view(bits)
    for start in range(0, values.shape[-1], _STRIP):
        target[..., start : start + _STRIP] = values[..., start : start + _STRIP]
