"""Attention for Hopper GPUs, in Pallas Mosaic GPU."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxtext_kernels import interpreter, tiled
from maxtext_kernels.gpu.passes import backward, forward
from maxtext_kernels.gpu.pipeline import TILE


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, offset: jax.Array, scale: float
) -> jax.Array:
    params = plgpu.InterpretGPUParams(detect_races=True)
    passes = interpreter.on_this_target(forward, backward, params)
    return tiled.attention(passes, (TILE, TILE), q, k, v, mask, offset, scale)
