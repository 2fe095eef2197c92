"""The GGUF file itself: which type each tensor takes, and writing them one at a time."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from maxtext.checkpoints.gguf.architecture import Tensors
from maxtext.errors import UserError
from maxtext.io import storage

Shape = tuple[int, ...]
# By export_dtype: the type of the matrices, and the file's name for that.
DTYPES = {
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "bfloat16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "float32": (Type.F32, gguf.LlamaFileType.ALL_F32),
}
_VALUE_TYPES = {int: Value.UINT32, bytes: Value.ARRAY}  # Where the package guesses otherwise.
_LARGEST_F16 = float(np.finfo(np.float16).max)
_LARGEST = {Type.F16: _LARGEST_F16, Type.Q8_0: 127 * _LARGEST_F16}  # Its scales are float16.


def is_rounded(name: str, shape: Shape) -> bool:
    """Returns whether a tensor takes the file's dtype. llama.cpp wants the others in float32."""
    return len(shape) > 1 and not name.endswith(
        (".bias", "gate_inp.weight", "position_embd.weight", "conv1d.weight")
    )


def matrix_type(dtype: str, shape: Shape) -> Type:
    """Returns the type of such a tensor: float16, if the dtype's blocks do not divide its rows."""
    wanted, _ = DTYPES[dtype]
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block else wanted


def rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the float32 values that llama.cpp will read for rows of a matrix."""
    kind = matrix_type(dtype, x.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        return gguf.dequantize(gguf.quantize(np.ascontiguousarray(x), kind), kind)


def write(
    path: str,
    architecture: str,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    tensors: Tensors,
    dtype: str,
) -> None:
    """Writes a file. `shapes` lists the tensors in their order, as the header comes before them.

    Raises:
      UserError: if the dtype cannot hold a value.
    """
    logging.getLogger("gguf").setLevel(logging.WARNING)
    types = {
        name: matrix_type(dtype, shape) if is_rounded(name, shape) else Type.F32
        for name, shape in shapes.items()
    }
    with (
        storage.writing(path) as local,
        contextlib.closing(gguf.GGUFWriter(local, architecture)) as writer,
    ):
        writer.add_file_type(DTYPES[dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or Value.get_type(value))
        for name, shape in shapes.items():
            in_bytes = gguf.quant_shape_to_byte_shape(shape, types[name])
            writer.add_tensor_info(
                name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[name]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, x in tensors:
            if (peak := max(x.max(), -x.min())) > _LARGEST.get(types[name], math.inf):
                raise UserError(
                    f"export_dtype={dtype} cannot hold {name}, which reaches {peak:g} and would "
                    "become infinite; set export_dtype=bfloat16, or float32"
                )
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(x), types[name]))
