"""Quantised weights, which are widened to float32 a block at a time as they are read."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxtext.checkpoints.huggingface.ranges import FLOATS, Readable, StoredTensor
from maxtext.errors import shorten
from maxtext.models.family import require_one_of, require_sizes

FP8, MXFP4 = "fp8", "mxfp4"  # Both as `quant_method`, and as the `dtype` of such a tensor.
_GROUP = 32  # MXFP4's values with one scale.
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # Of MXFP4, by their three bits.
# Settings of fp8 that we take only at these values, the first of which is the default. ue8m0 means
# that the scales are powers of two, which changes nothing for a reader.
_FP8_CHOICES = {"fmt": ["e4m3"], "activation_scheme": ["dynamic"], "scale_fmt": ["float", "ue8m0"]}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a model is quantised. `tile` is the rows and columns that share one of fp8's scales."""

    method: str = ""
    tile: tuple[int, int] = (128, 128)


def scheme(config: Any) -> Scheme:
    """Returns what a quantization_config says. Raises ValueError if we cannot read such weights."""
    if config is None:
        return Scheme()
    if not (isinstance(config, dict) and "quant_method" in config):
        raise ValueError(f"quantization_config={shorten(config)} names no quant_method")
    require_one_of("quantization_config.quant_method", config["quant_method"], [FP8, MXFP4])
    if config["quant_method"] == MXFP4:
        return Scheme(MXFP4)
    for name, choices in _FP8_CHOICES.items():
        require_one_of(f"quantization_config.{name}", config.get(name) or choices[0], choices)
    name, tile = "quantization_config.weight_block_size", config.get("weight_block_size", [128] * 2)
    if not (isinstance(tile, list) and len(tile) == 2):
        raise ValueError(f"{name}={shorten(tile)} is not supported, only a tile's rows and columns")
    for size in tile:
        require_sizes({name: size}, name)
    return Scheme(FP8, (int(tile[0]), int(tile[1])))


def joined(stored: Mapping[str, StoredTensor], how: Scheme) -> dict[str, Readable]:
    """Returns the tensors with each quantised one and its scales as one, under the weight's name.

    Raises:
      ValueError: if a quantised tensor has no scales that fit it.
    """
    tensors: dict[str, Readable] = dict(stored)
    for name, values in stored.items():
        if how.method == FP8 and values.dtype == "F8_E4M3" and len(values.shape) >= 2:
            tiles = [-(-n // size) for n, size in zip(values.shape[-2:], how.tile, strict=True)]
            scales = f"{name}_scale_inv"
            _require_scales(stored, scales, [*values.shape[:-2], *tiles], [*FLOATS, "F8_E8M0"])
            tensors[name] = Fp8Tensor(values, stored[scales], how.tile)
            del tensors[scales]
        elif how.method == MXFP4 and name.endswith("_blocks"):
            if values.dtype != "U8" or len(values.shape) < 3 or values.shape[-1] != _GROUP // 2:
                raise ValueError(f"{name} is {values.dtype} {values.shape}, not blocks of 16 bytes")
            weight = name.removesuffix("_blocks")
            _require_scales(stored, scales := f"{weight}_scales", values.shape[:-1], ["U8"])
            if weight in stored:
                raise ValueError(f"it has both {weight} and {name}")
            tensors[weight] = Mxfp4Tensor(values, stored[scales])
            del tensors[name], tensors[scales]
    return tensors


def _require_scales(
    stored: Mapping[str, StoredTensor], name: str, shape: list[int], dtypes: list[str]
) -> None:
    if name not in stored:
        raise ValueError(f"{name} is absent")
    if stored[name].shape != shape:
        raise ValueError(f"{name} is {stored[name].shape}, and should be {shape}")
    if stored[name].dtype not in dtypes:
        raise ValueError(f"{name} is {stored[name].dtype}, not {' or '.join(dtypes)}")


@dataclasses.dataclass(frozen=True)
class Fp8Tensor:
    """Matrices of 8-bit floats, with a scale for each tile. Tiles at the edges may be partial."""

    values: StoredTensor
    scales: StoredTensor
    tile: tuple[int, int]
    dtype: str = FP8

    @property
    def shape(self) -> list[int]:
        """That of the values."""
        return self.values.shape

    def entry(self, index: int) -> "Fp8Tensor":
        """Returns one of several matrices."""
        return Fp8Tensor(self.values.entry(index), self.scales.entry(index), self.tile)

    def read(self, *index: slice) -> np.ndarray:
        """Returns a float32 block of one matrix."""
        rows, columns = (*index, slice(None))[:2]
        tile_rows = np.arange(self.shape[0])[rows] // self.tile[0]
        tile_columns = np.arange(self.shape[1])[columns] // self.tile[1]
        scales = self.scales.read(slice(tile_rows[0], tile_rows[-1] + 1))
        if self.scales.dtype == "F8_E8M0":
            scales = _floats("float8_e8m0fnu").take(scales)
        values = _floats("float8_e4m3fn").take(self.values.read(rows, columns))
        bands = np.split(values, np.flatnonzero(np.diff(tile_rows)) + 1)
        by_column = scales.astype(np.float32)[np.unique(tile_rows) - tile_rows[0]][:, tile_columns]
        with np.errstate(over="ignore", invalid="ignore"):  # The reader refuses such results.
            for band, factors in zip(bands, by_column, strict=True):
                band *= factors
        return values


@dataclasses.dataclass(frozen=True)
class Mxfp4Tensor:
    """Matrices of 4-bit floats, with a power of two for every 32 inputs.

    They are always [outputs, inputs], even in a model whose unpacked matrices are the other way.
    """

    blocks: StoredTensor  # [..., outputs, inputs / 32, 16]
    scales: StoredTensor  # [..., outputs, inputs / 32]
    dtype: str = MXFP4

    @property
    def shape(self) -> list[int]:
        """That of the unpacked values."""
        return [*self.scales.shape[:-1], self.scales.shape[-1] * _GROUP]

    def entry(self, index: int) -> "Mxfp4Tensor":
        """Returns one of several matrices."""
        return Mxfp4Tensor(self.blocks.entry(index), self.scales.entry(index))

    def read(self, *index: slice) -> np.ndarray:
        """Returns a float32 block of one matrix."""
        rows, columns = (*index, slice(None))[:2]
        blocks = self.blocks.read(rows)
        values = _pairs().take(blocks, axis=0).reshape(len(blocks), -1, _GROUP)
        with np.errstate(over="ignore"):  # The reader refuses such results.
            values *= _floats("float8_e8m0fnu").take(self.scales.read(rows))[..., None]
        return values.reshape(len(blocks), -1)[:, columns]


@functools.cache
def _floats(dtype: str) -> np.ndarray:
    """Returns the value of each byte in an 8-bit type. Looking up is faster than converting."""
    return np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).astype(np.float32)


@functools.cache
def _pairs() -> np.ndarray:
    """Returns [256, 2]: the two values of MXFP4 in each byte, the low four bits first."""
    values, bits = np.concatenate([_MAGNITUDES, -_MAGNITUDES]), np.arange(256)
    return np.stack([values[bits & 15], values[bits >> 4]], 1)
