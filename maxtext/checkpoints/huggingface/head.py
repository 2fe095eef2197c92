"""Tells a head of its own from a copy of the embedding, in a model whose config.json ties them.

Some tools store a tied head twice. Others train the two apart, and leave the setting as it was;
transformers then keeps both. The files are read in ranges, as `safetensors` would need all of a
bucket's file on this disk.
"""

import dataclasses
import json
import math

import jax.numpy as jnp
import numpy as np

from maxtext.checkpoints.huggingface.folder import MAX_JSON_BYTES, Folder
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.family import HuggingFaceFormat

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
_ELEMENTS_AT_A_TIME = 2**23


@dataclasses.dataclass(frozen=True)
class _Stored:
    """A tensor in a safetensors file. `offset` is that of its first byte."""

    path: str
    offset: int
    dtype: np.dtype
    shape: list[int]

    def read(self, start: int) -> np.ndarray:
        stop, size = min(start + _ELEMENTS_AT_A_TIME, math.prod(self.shape)), self.dtype.itemsize
        content = storage.read(self.path, self.offset + start * size, self.offset + stop * size)
        return np.frombuffer(content, self.dtype, stop - start).astype(np.float32, copy=False)


def has_own_head(folder: Folder, layout: HuggingFaceFormat) -> bool:
    """Returns whether the files hold a head that differs from the embedding in any element.

    It is False for files that are missing or damaged: loading the weights says what is wrong.
    """
    try:
        head = _locate(folder, layout.tensors[params.HEAD])
        table = _locate(folder, layout.tensors[params.EMBEDDING])
        starts = range(0, math.prod(head.shape), _ELEMENTS_AT_A_TIME)
        return head.shape != table.shape or not all(
            np.array_equal(head.read(start), table.read(start)) for start in starts
        )
    except (UserError, OSError, KeyError, ValueError, TypeError, RecursionError):
        return False


def _locate(folder: Folder, name: str) -> _Stored:
    """Returns where a tensor lies. Raises KeyError if there is none of that name."""
    if not (path := folder.weights_file(name)):
        raise KeyError(name)
    length = int.from_bytes(storage.read(path, 0, 8), "little")
    entry = json.loads(storage.read(path, 8, 8 + min(length, MAX_JSON_BYTES)))[name]
    first, _ = entry["data_offsets"]
    return _Stored(path, 8 + length + first, jnp.dtype(DTYPES[entry["dtype"]]), entry["shape"])
