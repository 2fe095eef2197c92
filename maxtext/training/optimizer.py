"""The learning rate and the optimizers, with the state trees of MaxText's checkpoints."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import optax


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear warm-up from 0, a cosine down to the final rate, and 0 from `steps` on."""

    peak: float
    steps: int
    warmup_fraction: float
    final_fraction: float

    def __call__(self, step: jax.typing.ArrayLike) -> jax.Array:
        step, warmup = jnp.asarray(step), int(self.warmup_fraction * self.steps)
        progress = (step - warmup) / max(1, self.steps - warmup - 1)
        cosine = (1 + jnp.cos(jnp.pi * progress)) / 2
        decayed = self.final_fraction + (1 - self.final_fraction) * cosine
        fraction = jnp.where(step < warmup, step / max(1, warmup), decayed)
        return jnp.where(step < self.steps, self.peak * fraction, 0.0)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    kind: str  # "adamw" or "adam_pax"
    schedule: Schedule
    b1: float
    b2: float
    eps: float
    eps_root: float
    weight_decay: float
    mu_dtype: str
    undecayed: tuple[str, ...] = ()  # Patterns of parameters' paths.

    def decayed(self, params: optax.Params) -> optax.Params:
        def is_decayed(path: jax.tree_util.KeyPath, _: jax.Array) -> bool:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            return not any(re.search(pattern, name) for pattern in self.undecayed)

        return jax.tree.map_with_path(is_decayed, params)


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    if config.kind == "adam_pax":
        return _adam_pax(config)
    return optax.adamw(
        config.schedule,
        config.b1,
        config.b2,
        config.eps,
        config.eps_root,
        config.mu_dtype,
        config.weight_decay,
        config.decayed if config.undecayed else None,
    )


def _adam_pax(config: OptimizerConfig) -> optax.GradientTransformation:
    """AdamW's update, from moments that are stored with their bias already corrected."""

    def update(
        grads: optax.Updates, state: optax.ScaleByAdamState, params: optax.Params
    ) -> tuple[optax.Updates, optax.ScaleByAdamState]:
        count, rate = state.count + 1, config.schedule(state.count)

        def corrected(decay: float) -> jax.Array:
            return 1 - (1 - decay) / (1 - decay ** count.astype(jnp.float32))

        def change(mu: jax.Array, nu: jax.Array, param: jax.Array, decays: bool) -> jax.Array:
            direction = mu / (jnp.sqrt(nu + config.eps_root) + config.eps)
            return -rate * (direction + decays * config.weight_decay * param)

        mu = optax.tree.update_moment(grads, state.mu, corrected(config.b1), 1)
        nu = optax.tree.update_moment(grads, state.nu, corrected(config.b2), 2)
        updates = jax.tree.map(change, mu, nu, params, config.decayed(params))
        return updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam(mu_dtype=config.mu_dtype).init, update)
