"""The learning rate at each step."""

import abc
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    """A linear warm-up from 0, a way down to the final rate, and 0 from `steps` on."""

    peak: float
    steps: int
    warmup_fraction: float
    final_fraction: float

    @property
    def warmup_steps(self) -> int:
        """The number of steps before the peak."""
        return int(self.warmup_fraction * self.steps)

    @abc.abstractmethod
    def height(self, step: jax.Array) -> jax.Array:
        """Returns where a step after the warm-up is: from 1 at the peak to 0 at the final rate."""

    def __call__(self, step: jax.typing.ArrayLike) -> jax.Array:
        step, warmup = jnp.asarray(step), self.warmup_steps
        decayed = self.final_fraction + (1 - self.final_fraction) * self.height(step)
        fraction = jnp.where(step < warmup, step / max(1, warmup), decayed)
        return jnp.where(step < self.steps, self.peak * fraction, 0.0)


@dataclasses.dataclass(frozen=True)
class WarmupCosine(Schedule):
    """Follows a cosine from the end of the warm-up to the last step."""

    def height(self, step: jax.Array) -> jax.Array:
        return _cosine((step - self.warmup_steps) / max(1, self.steps - self.warmup_steps - 1))


@dataclasses.dataclass(frozen=True)
class WarmupStableDecay(Schedule):
    """Stays at the peak until the last `decay_fraction` of the steps."""

    decay_fraction: float
    decay_style: Literal["linear", "cosine"]

    def height(self, step: jax.Array) -> jax.Array:
        length = int(self.decay_fraction * self.steps)
        if length == 1 and self.decay_style == "cosine":  # MaxText's cosine of one step is its end.
            length = 2
        progress = jnp.maximum(0, step - (self.steps - length)) / max(1, length - 1)
        return _cosine(progress) if self.decay_style == "cosine" else 1 - progress


def _cosine(progress: jax.Array) -> jax.Array:
    return (1 + jnp.cos(jnp.pi * progress)) / 2
