"""The backend for NVIDIA GPUs from Ampere on, in Pallas Triton."""

import jax
import jax.numpy as jnp

from maxtext_kernels import interpreter, tiled
from maxtext_kernels.operands import Masking, Options, Results
from maxtext_kernels.target import current_target
from maxtext_kernels.triton import tuning
from maxtext_kernels.triton.passes import backward, forward


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp from the Triton kernels, which a CPU interprets."""
    size = q.shape[3]
    zeros = [(0, 0)] * 3 + [(0, sum(tuning.head_parts(size)) - size)]  # They change no score.
    q, k, v = (jnp.pad(x, zeros) for x in (q, k, v))
    tilings = tuning.tilings(current_target().capability, size, q.dtype.name)
    passes = interpreter.on_this_target(forward, backward, True, log_base=2, tilings=tilings)
    tiles = tuning.MAX_TILE, tuning.MAX_TILE
    out, logsumexp = tiled.padded_attention(passes, tiles, q, k, v, masking, options)
    return Results(out[..., :size], logsumexp)
