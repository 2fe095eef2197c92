"""Rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from maxtext.parallel.matmul import on_single_cpu
from maxtext_kernels import cpu_rowwise


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    """The frequencies of a rotary embedding, and which elements of a head it pairs."""

    min_timescale: float
    max_timescale: float
    interleaved: bool = False  # A pair is elements 2i and 2i + 1; else i and i + D / 2.
    scaling: str = ""  # "", "linear" or "llama3"
    factor: float = 1.0  # By which the scaling stretches wavelengths.
    original_length: int = 0  # For "llama3".


@struct.dataclass
class Rotation:
    """The rotary tables for a batch's positions. They are made once, and shared by layers."""

    cos: jax.Array  # [B, T, 1, D / 2]
    sin: jax.Array
    interleaved: bool = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates queries or keys, [B, T, heads, D], in float32."""
        if on_single_cpu() and not self.interleaved:
            cos, sin = (table.reshape(-1, table.shape[-1]) for table in (self.cos, self.sin))
            return cpu_rowwise.rotate(x.reshape(-1, *x.shape[2:]), cos, sin).reshape(x.shape)
        pair_axis = -1 if self.interleaved else -2
        pairs = x.reshape(*x.shape[:-1], *((-1, 2) if self.interleaved else (2, -1)))
        u, w = jnp.unstack(pairs.astype(jnp.float32), axis=pair_axis)
        turned = jnp.stack([u * self.cos - w * self.sin, w * self.cos + u * self.sin], pair_axis)
        return turned.reshape(x.shape).astype(x.dtype)


def rotation(config: RopeConfig, head_size: int, positions: jax.Array) -> Rotation:
    """Returns the tables for positions [B, T]."""
    ratio = config.max_timescale / config.min_timescale
    frequency = 1 / (config.min_timescale * ratio ** (np.arange(0, head_size, 2) / head_size))
    if config.scaling == "linear":
        frequency /= config.factor
    elif config.scaling == "llama3":
        # Waves longer than the original length are stretched, those under a quarter of it are
        # kept, and the ones between are blended.
        kept = np.clip((config.original_length * frequency / (2 * np.pi) - 1) / 3, 0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / config.factor
    angle = positions[:, :, None, None] * frequency.astype(np.float32)
    # Without the barrier, XLA fuses the tables into their uses, and works them out for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angle), jnp.sin(angle)))
    return Rotation(cos, sin, config.interleaved)
