"""Lets an optimizer that draws random numbers be checkpointed."""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def storing_key_data(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns the optimizer with each random key in its state kept as plain integers.

    JAX's typed keys cannot be saved or checksummed as arrays. Without any, the state is unchanged.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> Any:
        return jax.tree.map(_as_data, optimizer.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if any(leaf.dtype == jnp.uint32 for leaf in jax.tree.leaves(state)):
            state = jax.tree.map(_as_it_was, state, jax.eval_shape(optimizer.init, params))
        updates, state = optimizer.update(updates, state, params, **extra)
        return updates, jax.tree.map(_as_data, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _as_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _as_it_was(leaf: Any, original: Any) -> Any:
    return jax.random.wrap_key_data(leaf) if _is_key(original) else leaf
