"""The Triton kernels' tiles, warps and stages, for each GPU, dtype and head size.

They come from the compiler's reports, and not from timings: the largest tiles that fit in shared
memory and spill next to no registers, with a tile being fetched during the matmuls where there is
room for that. tests/platforms/triton_compile_test.py holds them to it.
"""

from typing import NamedTuple

MAX_TILE = 128  # Every tile divides it.
# Triton's arrays have powers of two for sides. A head of another size is kept in two parts, so that
# 80, 96 and 192 take no more arithmetic than they need.
_HEAD_PARTS = (32,), (64,), (64, 16), (64, 32), (128,), (128, 64), (256,)


class Tiling(NamedTuple):
    """How one kernel is launched."""

    owned: int  # The tokens that a thread block keeps.
    streamed: int  # The tokens that pass them in one step.
    warps: int
    stages: int  # Of Triton's pipeline. With 3, a tile arrives while the one before is multiplied.


class Tilings(NamedTuple):
    """The tiling of each of the three kernels."""

    out: Tiling
    d_queries: Tiling
    d_keys: Tiling


# Each table is {greatest head size: (out, d_queries, d_keys)}.
_A100 = {  # 163 KiB of shared memory for a block.
    64: ((128, 64, 4, 3), (128, 32, 4, 3), (128, 32, 4, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    192: ((128, 32, 8, 3), (64, 32, 4, 3), (32, 32, 4, 3)),
    256: ((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 8, 3)),
}
_HOPPER = {  # 227 KiB. With 3 stages, ptxas would make each wgmma of d_keys wait for the last.
    64: ((128, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2)),
    256: ((128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 8, 2)),
}
_BLACKWELL = {  # 227 KiB, and sums are kept in tensor memory.
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    256: ((128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 8, 3)),
}
_SMALL = {  # 99 KiB, the least of any GPU from Ampere on: A10, L4, RTX 3090 to 5090.
    64: _A100[64],
    128: ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    192: ((128, 32, 8, 3), (64, 32, 4, 3), (32, 32, 4, 3)),
    256: ((64, 16, 4, 3), (32, 32, 4, 3), (32, 32, 8, 3)),
}
_CAPPED = _SMALL | {  # For the A100 too. A cap keeps one more tile of scores in the registers.
    128: ((128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 4, 3)),
}
_FLOAT32 = {  # For any GPU.
    64: ((64, 32, 4, 3), (32, 32, 4, 3), (32, 32, 4, 3)),
    128: ((32, 16, 4, 3), (32, 16, 4, 3), (32, 16, 4, 3)),
    256: ((32, 16, 4, 2), (16, 16, 4, 2), (16, 16, 4, 2)),
}
_BY_CAPABILITY = {(8, 0): _A100, (9, 0): _HOPPER, (10, 0): _BLACKWELL, (10, 3): _BLACKWELL}


def head_parts(size: int) -> tuple[int, ...]:
    """Returns the widths of the parts of a head, which add up to at least `size`."""
    return next(parts for parts in _HEAD_PARTS if sum(parts) >= size)


def tilings(capability: tuple[int, int], size: int, dtype: str, has_cap: bool) -> Tilings:
    """Returns the tilings for a GPU of this compute capability, and heads of this size."""
    table = _FLOAT32 if dtype == "float32" else _BY_CAPABILITY.get(capability, _SMALL)
    if has_cap and table in (_A100, _SMALL):
        table = _CAPPED
    row = next(row for greatest, row in table.items() if size <= greatest)
    return Tilings(*(Tiling(*numbers) for numbers in row))
