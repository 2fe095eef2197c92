"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from maxtext.models.config import RopeConfig


@struct.dataclass
class Rotation:
    """Made once for a batch and shared by all layers."""

    cos: jax.Array  # [B, T, 1, D / 2]
    sin: jax.Array
    interleaved: bool = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        pair_axis = -1 if self.interleaved else -2
        pairs = x.reshape(*x.shape[:-1], *((-1, 2) if self.interleaved else (2, -1)))
        u, w = jnp.unstack(pairs.astype(jnp.float32), axis=pair_axis)
        turned = jnp.stack([u * self.cos - w * self.sin, w * self.cos + u * self.sin], pair_axis)
        return turned.reshape(x.shape).astype(x.dtype)


def rotation(config: RopeConfig, head_size: int, positions: jax.Array) -> Rotation:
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
