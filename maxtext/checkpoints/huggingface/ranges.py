"""Reads parts of a safetensors file by byte ranges, and keeps no file open.

The library would need all of a bucket's file on this disk, and cannot give NumPy 8-bit floats. The
file is the length of a JSON header, that header, and the tensors' elements in row-major order.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from maxtext.checkpoints.huggingface.folder import MAX_JSON_BYTES
from maxtext.errors import UserError
from maxtext.io import storage

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
# The 8-bit types are read as their bits, which `quantized.py` decodes.
_DTYPES = {name: jnp.dtype(dtype) for name, dtype in FLOATS.items()}
_DTYPES |= dict.fromkeys(["U8", "F8_E4M3", "F8_E8M0"], jnp.dtype("uint8"))
_ROWS_TO_COMPARE = 2048  # At a time.


class Readable(Protocol):
    """A tensor of which any block can be read. `dtype` is the format's name for its type."""

    @property
    def shape(self) -> list[int]: ...

    @property
    def dtype(self) -> str: ...

    def entry(self, index: int) -> "Readable":
        """Returns one entry of its first axis, such as an expert's matrix. Nothing is read."""
        ...

    def read(self, *index: slice) -> np.ndarray:
        """Returns a block, which is not empty."""
        ...


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. `offset` is its first byte."""

    path: str
    offset: int
    dtype: str
    shape: list[int]

    def entry(self, index: int) -> "StoredTensor":
        """Returns one entry of its first axis. Nothing is read."""
        return StoredTensor(self.path, self._start_of(index), self.dtype, self.shape[1:])

    def read(self, *index: slice) -> np.ndarray:
        """Returns a block. It is one request, for all rows from its first to its last, whole."""
        rows = range(self.shape[0])[index[0]]
        content = storage.read(self.path, self._start_of(rows[0]), self._start_of(rows[-1] + 1))
        values = np.frombuffer(content, _DTYPES[self.dtype]).reshape(-1, *self.shape[1:])
        return values[:: rows.step, *index[1:]]

    def _start_of(self, row: int) -> int:
        return self.offset + row * math.prod(self.shape[1:]) * _DTYPES[self.dtype].itemsize


@contextlib.contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Turns a failure to read a file's header into a UserError that calls the file damaged."""
    try:
        yield
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and storage.is_remote(path):
            raise  # That is the bucket's failure, and not the file's.
        raise UserError(f"{path} is damaged ({error}); download it again") from None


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
            if not all(type(n) is int and n >= 0 for n in [start, stop, *shape]):
                raise ValueError(f"{name} has an impossible shape or place")
            is_known = dtype in _DTYPES  # Any other is refused by its name later.
            size = math.prod(shape) * _DTYPES[dtype].itemsize if is_known else stop - start
            if (start, stop) != (end, end + size) or size < 0:
                raise ValueError(f"{name} is out of place")
            tensors[name], end = StoredTensor(path, 8 + length + start, dtype, list(shape)), stop
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header cannot be read: {error!r}") from None
    if [file.size for file in storage.find(path)] != [8 + length + end]:
        raise ValueError("it is not as long as its header says")
    return tensors


def read_metadata(path: str) -> dict[str, str]:
    """Returns the notes in the header of a file that `read_header` has taken."""
    length = int.from_bytes(storage.read(path, 0, 8), "little")
    notes = json.loads(storage.read(path, 8, 8 + length)).get("__metadata__")
    return {name: str(x) for name, x in notes.items()} if isinstance(notes, dict) else {}


def are_equal(one: Readable, other: Readable) -> bool:
    """Returns whether two tensors of floats have one shape and the same values."""
    pieces = (slice(i, i + _ROWS_TO_COMPARE) for i in range(0, one.shape[0], _ROWS_TO_COMPARE))
    return one.shape == other.shape and all(
        np.array_equal(one.read(piece).astype(np.float32), other.read(piece).astype(np.float32))
        for piece in pieces
    )
