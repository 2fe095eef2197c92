"""The learning rate at each step."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class WarmupCosine:
    """A linear warm-up from 0, a cosine down to the final rate, and 0 from `steps` on."""

    peak: float
    steps: int
    warmup_fraction: float
    final_fraction: float

    @property
    def warmup_steps(self) -> int:
        """The number of steps before the peak."""
        return int(self.warmup_fraction * self.steps)

    def __call__(self, step: jax.typing.ArrayLike) -> jax.Array:
        step, warmup = jnp.asarray(step), self.warmup_steps
        progress = (step - warmup) / max(1, self.steps - warmup - 1)
        cosine = (1 + jnp.cos(jnp.pi * progress)) / 2
        decayed = self.final_fraction + (1 - self.final_fraction) * cosine
        fraction = jnp.where(step < warmup, step / max(1, warmup), decayed)
        return jnp.where(step < self.steps, self.peak * fraction, 0.0)
