"""The backend for NVIDIA GPUs from Ampere on, in Pallas Triton."""

import jax

from maxtext_kernels import interpreter, tiled
from maxtext_kernels.operands import Masking, Options, Results
from maxtext_kernels.target import current_target
from maxtext_kernels.triton import tuning
from maxtext_kernels.triton.passes import backward, forward


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp from the Triton kernels, which a CPU interprets."""
    size, value_size = q.shape[3], v.shape[3]
    q, k, v = (tiled.widen(x, sum(tuning.head_parts(x.shape[3]))) for x in (q, k, v))
    tilings = tuning.tilings(
        current_target().capability, size, q.dtype.name, bool(options.soft_cap)
    )
    passes = interpreter.on_this_target(forward, backward, True, log_base=2, tilings=tilings)
    tiles = tuning.MAX_TILE, tuning.MAX_TILE
    out, logsumexp = tiled.padded_attention(passes, tiles, q, k, v, masking, options)
    return Results(out[..., :value_size], logsumexp)
