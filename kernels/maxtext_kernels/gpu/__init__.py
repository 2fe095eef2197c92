"""The backend for Hopper GPUs, in Pallas Mosaic GPU."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxtext_kernels import interpreter, tiled
from maxtext_kernels.gpu.passes import backward, forward
from maxtext_kernels.gpu.pipeline import TILE
from maxtext_kernels.operands import Masking, Options, Results


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp from the GPU kernels, which a CPU interprets."""
    params = plgpu.InterpretGPUParams(detect_races=True)
    passes = interpreter.on_this_target(forward, backward, params, log_base=2)
    return tiled.padded_attention(passes, (TILE, TILE), q, k, v, masking, options)
