"""The devices, shapes and dtypes that each backend takes. Asking here does not import Pallas."""

import dataclasses
import re

import jax

from maxtext_kernels import cpu
from maxtext_kernels.target import Target

TPU_LANES = 128
TPU_MAX_TILES = 2**17  # Their list takes half of the scalar memory, which is 1 MiB from v5e on.
_MOSAIC_GPU_JAX = (0, 11, 2)
_FIRST_JAX_WITHOUT_TRITON = (0, 12, 2)
AMPERE, HOPPER = (8, 0), (9, 0)  # Compute capabilities.
_NEEDS_AMPERE = "needs an NVIDIA GPU of compute capability 8.0 or more, not {}"
_NEEDS_TRITON = "needs Pallas Triton, which JAX {} no longer has (pip install 'jax<0.12.2')"


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the choice of a backend depends on, for one device's share of a call."""

    batch: int
    queries: int
    keys: int
    head_size: int
    dtype: str
    is_causal: bool  # `Masking.is_causal` is set, and no offset was given.
    has_cap: bool = False  # `Options.soft_cap` is set.
    has_depths: bool = False  # `Masking.depths` are given.
    value_size: int = 0  # If the values are narrower than the keys.


def tpu_max_tile(target: Target) -> int:
    """Returns the most tokens along a side of a tile of the TPU kernels.

    From v6e on, the matrix units are 256 wide, and finish a tile of 512 in less time than a step
    of the grid costs. Tiles larger than 1,024 would skip too little of a packed row.
    """
    return 1024 if re.match(r"TPU ?v?[6-9]", target.kind) else 512


def obstacle(backend: str, problem: Problem, target: Target) -> str:
    """Returns why the backend cannot run the problem on the target, or "" if it can.

    The reason completes a sentence that starts with the backend's name.
    """
    p, platform = problem, target.platform
    sized = f"takes head sizes up to {cpu.MAX_HEAD_SIZE}, not {p.head_size}"
    needs_ampere = _NEEDS_AMPERE.format(target.kind)
    side = tpu_max_tile(target)
    tiles = p.batch * -(-p.queries // side) * -(-p.keys // side)
    needs = {  # For each backend: {the reason to give: whether the requirement is met}.
        "cpu": {
            f"does not run on {target.kind}": platform == "cpu",
            sized: p.head_size <= cpu.MAX_HEAD_SIZE,
        },
        "gpu": {
            f"needs a Hopper GPU, not {target.kind}": platform == "cpu"
            or target.capability == HOPPER,
            f"needs JAX 0.11.2 or later, not {jax.__version__}": (
                jax.__version_info__ >= _MOSAIC_GPU_JAX
            ),
            f"takes bfloat16, not {p.dtype}": p.dtype == "bfloat16",
            f"takes head sizes 64, 128 and 256, and 192 with values of up to 128, not "
            f"{p.head_size}": p.head_size in (64, 128, 256)
            or (p.head_size == 192 and 0 < p.value_size <= 128),
        },
        "triton": {
            needs_ampere: platform == "cpu" or target.capability >= AMPERE,
            _NEEDS_TRITON.format(jax.__version__): jax.__version_info__ < _FIRST_JAX_WITHOUT_TRITON,
            sized: p.head_size <= cpu.MAX_HEAD_SIZE,
        },
        "tpu": {
            f"needs a TPU v5e or later, not {target.kind}": platform == "cpu"
            or re.match(r"TPU ?v?[5-9]", target.kind),
            sized: p.head_size <= cpu.MAX_HEAD_SIZE,
            f"takes up to {TPU_MAX_TILES:,} tiles of {side} x {side} in all rows, "
            f"not {tiles:,}": tiles <= TPU_MAX_TILES,
        },
        "cudnn": {
            "needs an NVIDIA GPU in this machine": "NVIDIA" in target.kind and target.is_present,
            needs_ampere: target.capability >= AMPERE,
            "takes only plain causal rows": p.is_causal
            and p.queries == p.keys
            and not p.has_depths,
            "takes no cap on scores": not p.has_cap,
            "takes only values as wide as the keys": not p.value_size,
            f"takes bfloat16, not {p.dtype}": p.dtype == "bfloat16",
            f"takes head sizes 8, 16, ... 128, not {p.head_size}": p.head_size in range(8, 129, 8),
            f"takes even lengths, not {p.keys}": p.keys % 2 == 0,
        },
    }
    return next((cause for cause, holds in needs.get(backend, {}).items() if not holds), "")


def obstacle_to_triton(target: Target) -> str:
    """Returns why no Triton kernel can run on a GPU, in the manner of `obstacle`; or ""."""
    if jax.__version_info__ >= _FIRST_JAX_WITHOUT_TRITON:
        return _NEEDS_TRITON.format(jax.__version__)
    if target.capability < AMPERE:
        return _NEEDS_AMPERE.format(target.kind)
    return ""
