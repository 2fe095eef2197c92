"""AdamW, in Optax's form and in Pax's. Their states have the layout of MaxText's checkpoints."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import optax

from maxtext.models.params import path_of


@dataclasses.dataclass(frozen=True)
class AdamConfig:
    """The hyperparameters of `optax.adamw`."""

    schedule: optax.Schedule
    b1: float
    b2: float
    eps: float
    eps_root: float
    weight_decay: float
    mu_dtype: str
    undecayed: tuple[str, ...] = ()  # Regular expressions for the paths that get no weight decay.

    def decayed(self, params: optax.Params) -> optax.Params:
        """Returns, for each parameter, whether weight decay applies to it."""

        def is_decayed(keys: jax.tree_util.KeyPath, _: jax.Array) -> bool:
            return not any(re.search(pattern, path_of(keys)) for pattern in self.undecayed)

        return jax.tree.map_with_path(is_decayed, params)


def adamw(config: AdamConfig, nesterov: bool = False) -> optax.GradientTransformation:
    """Returns Optax's AdamW, except that the step rounds the first moment to `mu_dtype`.

    The step does that so that it can round stochastically.
    """
    with_dtype = functools.partial(
        optax.adamw,
        config.schedule,
        config.b1,
        config.b2,
        config.eps,
        config.eps_root,
        weight_decay=config.weight_decay,
        mask=config.decayed if config.undecayed else None,
        nesterov=nesterov,
    )
    return optax.GradientTransformation(with_dtype(config.mu_dtype).init, with_dtype(None).update)


def adam_pax(config: AdamConfig) -> optax.GradientTransformation:
    """Returns AdamW with moments that are stored with their bias already corrected."""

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
