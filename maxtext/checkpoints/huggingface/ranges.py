"""Reads parts of a safetensors file by byte ranges. The library would need all of it on this disk.

The file is the length of a JSON header, that header, and the tensors' elements in row-major order.
"""

import dataclasses
import json
import math

import jax.numpy as jnp
import numpy as np

from maxtext.checkpoints.huggingface.folder import MAX_JSON_BYTES
from maxtext.io import storage

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, with the methods of the library's slices. `offset` is its first byte."""

    path: str
    offset: int
    dtype: str
    shape: list[int]

    def get_shape(self) -> list[int]:
        """Returns its shape."""
        return self.shape

    def get_dtype(self) -> str:
        """Returns the format's name for its type."""
        return self.dtype

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        """Returns a block. It is one request, which takes the whole of each row that it touches."""
        first, *others = index if isinstance(index, tuple) else (index,)
        rows, inner = range(self.shape[0])[first], self.shape[1:]
        dtype, size = jnp.dtype(DTYPES[self.dtype]), math.prod(inner)
        start, stop = (self.offset + row * size * dtype.itemsize for row in (rows.start, rows.stop))
        values = np.frombuffer(storage.read(self.path, start, stop), dtype)
        return values.reshape(len(rows), *inner)[:, *others]


def read_header(path: str) -> dict[str, StoredTensor]:
    """Returns a file's tensors by name. Raises ValueError unless they fill it exactly."""
    length = int.from_bytes(storage.read(path, 0, 8), "little")
    if length > MAX_JSON_BYTES:
        raise ValueError("its header is too large")
    tensors, end = {}, 0
    try:
        entries = json.loads(storage.read(path, 8, 8 + length))
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            (start, stop), dtype, shape = entry["data_offsets"], entry["dtype"], entry["shape"]
            is_known = dtype in DTYPES  # Any other is refused by its name later.
            size = (
                math.prod(shape) * jnp.dtype(DTYPES[dtype]).itemsize if is_known else stop - start
            )
            if (start, stop) != (end, end + size):
                raise ValueError(f"{name} is out of place")
            tensors[name], end = StoredTensor(path, 8 + length + start, dtype, shape), stop
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header cannot be read: {error!r}") from None
    if [file.size for file in storage.find(path)] != [8 + length + end]:
        raise ValueError("it is not as long as its header says")
    return tensors


def are_equal(one: StoredTensor, other: StoredTensor, rows_at_a_time: int = 2048) -> bool:
    """Returns whether two tensors have one shape and the same values. The library's will do too."""
    rows = one.get_shape()[0]
    pieces = (slice(i, min(i + rows_at_a_time, rows)) for i in range(0, rows, rows_at_a_time))
    return one.get_shape() == other.get_shape() and all(
        np.array_equal(one[piece].astype(np.float32), other[piece].astype(np.float32))
        for piece in pieces
    )
