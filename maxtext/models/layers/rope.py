"""Rotary position embeddings."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from maxtext.parallel.matmul import on_single_cpu
from maxtext_kernels import cpu_rowwise


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Stretches every wavelength by `factor`."""

    factor: float

    def kept(self, frequency: np.ndarray, theta: float) -> np.ndarray:
        """Returns the share of each frequency that is left unstretched."""
        return np.zeros_like(frequency)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Stretches the waves that turn at most `low` times in the original length.

    Those that turn `high` times or more are kept, and the ones between are blended.
    """

    factor: float
    original_length: int
    low: float = 1.0
    high: float = 4.0

    def kept(self, frequency: np.ndarray, theta: float) -> np.ndarray:
        """Returns the share of each frequency that is left unstretched."""
        turns = self.original_length * frequency / (2 * np.pi)
        return np.clip((turns - self.low) / (self.high - self.low), 0, 1)


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """YaRN: stretches the waves that turn at most `beta_slow` times in the original length.

    Those that turn `beta_fast` times or more are kept. The blend between them is linear in the
    number of the pair, and `truncate` widens it to whole pairs.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def kept(self, frequency: np.ndarray, theta: float) -> np.ndarray:
        """Returns the share of each frequency that is left unstretched."""
        pairs = len(frequency)
        first, last = (
            pairs * math.log(self.original_length / (2 * math.pi * turns)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # The bound is the head's last element, and not its last pair: models were trained so.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)


Scaling = LinearScaling | Llama3Scaling | YarnScaling


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """Returns YaRN's multiplier of queries and keys, for waves that are stretched by `factor`."""
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    """The frequencies of a rotary embedding, and which elements of a head it pairs."""

    min_timescale: float
    max_timescale: float
    interleaved: bool = False  # A pair is elements 2i and 2i + 1; else i and i + D / 2.
    scaling: Scaling | None = None
    magnitude: float = 1.0  # Multiplies cos and sin, and so both queries and keys.
    share: float = 1.0  # Only so much of a head, at its start, is rotated.

    def rotated(self, head_size: int) -> int:
        """Returns how many of a head's elements are rotated."""
        return int(head_size * self.share)


@struct.dataclass
class Rotation:
    """The rotary tables for a batch's positions. They are made once, and shared by layers."""

    cos: jax.Array  # [B, T, 1, R / 2], for the first R elements of a head.
    sin: jax.Array
    interleaved: bool = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates queries or keys, [B, T, heads, D], in float32."""
        if (rotated := 2 * self.cos.shape[-1]) < x.shape[-1]:
            return jnp.concatenate([self(x[..., :rotated]), x[..., rotated:]], -1)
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
    rotated = config.rotated(head_size)
    frequency = 1 / (config.min_timescale * ratio ** (np.arange(0, rotated, 2) / rotated))
    if scaling := config.scaling:
        kept = scaling.kept(frequency, config.max_timescale)
        frequency = kept * frequency + (1 - kept) * frequency / scaling.factor
    angle = positions[:, :, None, None] * frequency.astype(np.float32)
    tables = config.magnitude * jnp.cos(angle), config.magnitude * jnp.sin(angle)
    # Without the barrier, XLA fuses the tables into their uses, and works them out for every head.
    cos, sin = jax.lax.optimization_barrier(tables)
    return Rotation(cos, sin, config.interleaved)
