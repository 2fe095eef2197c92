"""The tiles of the TPU's three kernels, and the VMEM that they take. It does not import Pallas."""

import math
import re
from typing import NamedTuple

import jax.numpy as jnp

from maxtext_kernels import limits, tiled
from maxtext_kernels.limits import TPU_LANES, Problem
from maxtext_kernels.operands import PassTiles, Tile
from maxtext_kernels.target import Target

_MIB = 2**20
_TILE_WITHIN_DEFAULT_VMEM = 512
_USABLE_VMEM = 0.9  # The rest is left to the compiler.
# A generous count of a kernel's intermediate values that are as large as its scores: those, the
# weights, the gradients of both, the mask's three operands, and copies in bfloat16.
_LIVE_SCORES = 10


class _Blocks(NamedTuple):
    """How many blocks of each kind a kernel has among its operands and results."""

    queries: int
    keys: int
    statistics: int


_BLOCKS = {"forward": _Blocks(2, 2, 1), "d_keys": _Blocks(2, 4, 2), "d_queries": _Blocks(3, 2, 2)}


def choose(wanted: PassTiles, problem: Problem, target: Target) -> PassTiles:
    """Returns the tiles to run: as large as `wanted` allows, or as is tuned where that has a 0.

    A side shrinks to what covers its length in as many tiles. The keys in one matmul are halved
    until the kernel fits VMEM, which changes neither the grid nor what is copied.
    """
    tuned, chosen = limits.tpu_max_tile(target), []
    for kernel, own in wanted._asdict().items():
        queries = tiled.tile_size(problem.queries, TPU_LANES, own.queries or tuned)
        keys = tiled.tile_size(problem.keys, TPU_LANES, own.keys or tuned)
        tile = Tile(queries, keys, min(own.keys_in_a_matmul or keys, keys))
        while tile.keys_in_a_matmul > TPU_LANES and not _fits(kernel, tile, problem, target):
            half = math.ceil(tile.keys_in_a_matmul / 2 / TPU_LANES) * TPU_LANES
            tile = tile._replace(keys_in_a_matmul=half)
        chosen.append(tile)
    return PassTiles(*chosen)


def obstacle(kernel: str, tile: Tile, problem: Problem, target: Target) -> str:
    """Returns why a kernel cannot run with a tile from `choose`, or "" if it can.

    `kernel` is a field of `PassTiles`. The reason completes a sentence that starts with the tile.
    """
    if not _fits(kernel, tile, problem, target):
        needed = _vmem(kernel, tile, problem.head_size, problem.dtype)
        return (
            f"needs about {needed / _MIB:,.0f} MiB of VMEM, and a kernel may have "
            f"{_usable_vmem(target) / _MIB:.0f} MiB; take a smaller one"
        )
    count = problem.batch * -(-problem.queries // tile.queries) * -(-problem.keys // tile.keys)
    if count > limits.TPU_MAX_TILES:
        return (
            f"makes {count:,} tiles in a device's rows, and the kernel takes up to "
            f"{limits.TPU_MAX_TILES:,}; take a larger one"
        )
    return ""


def vmem_limit(kernel: str, tile: Tile, head_size: int, dtype: str) -> int | None:
    """Returns the bytes of VMEM to allow a kernel, or None for the compiler's default."""
    return _vmem(kernel, tile, head_size, dtype) if max(tile) > _TILE_WITHIN_DEFAULT_VMEM else None


def _fits(kernel: str, tile: Tile, problem: Problem, target: Target) -> bool:
    return _vmem(kernel, tile, problem.head_size, problem.dtype) <= _usable_vmem(target)


def _usable_vmem(target: Target) -> float:
    """A core of a v5e or a v6e has 128 MiB. One of a v5p or a TPU7x has 64, and none has less."""
    return _USABLE_VMEM * _MIB * (128 if re.search(r"v[56]( lite|e)", target.kind) else 64)


def _vmem(kernel: str, tile: Tile, size: int, dtype: str) -> int:
    """Returns an estimate of the bytes that a kernel takes, on the high side."""
    count, itemsize = _BLOCKS[kernel], jnp.dtype(dtype).itemsize
    blocks = (
        count.queries * _matrix_bytes(tile.queries, size, itemsize)
        + count.keys * _matrix_bytes(tile.keys, size, itemsize)
        + count.statistics * _matrix_bytes(1, tile.queries)
    )
    if kernel == "d_keys":
        sums = 2 * _matrix_bytes(tile.keys, size)
    else:
        sums = _matrix_bytes(tile.queries, size) + 2 * _matrix_bytes(tile.queries, 1)
    scores = _LIVE_SCORES * _matrix_bytes(tile.queries, tile.keys_in_a_matmul)
    # Each block has two buffers, so that the next one can arrive during this step.
    return 2 * blocks + sums + scores + _MIB


def _matrix_bytes(rows: int, columns: int, itemsize: int = 4) -> int:
    """Returns the size of a matrix in VMEM, where it is padded to whole registers of 8 x 128."""
    return (rows + -rows % 8) * (columns + -columns % TPU_LANES) * itemsize
