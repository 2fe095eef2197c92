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
    # The kernels take values as wide as the keys; or, with keys of 192, values of 128.
    wide = tiled.widen(v, 128 if q.shape[3] == 192 else q.shape[3])
    out, logsumexp = tiled.padded_attention(passes, (TILE, TILE), q, k, wide, masking, options)
    return Results(out[..., : v.shape[3]], logsumexp)
