"""Skips an update whose loss or gradient norm lies far above those of the last steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

SKIPPED = "optim/step_skipped"  # The metric: 1 or 0.


class SpikeState(NamedTuple):
    """An optimizer's state, and the history that spikes are measured against. Names are MaxText's.

    Attributes:
      inner_state: the optimizer's. A skipped step leaves it alone, with its place in the schedule.
      losses: [interval], of the last steps. The nth step seen is at n % interval.
      grad_norms: likewise, after clipping.
      count: the steps seen, skipped or not.
      is_skipped: whether the last one was.
    """

    inner_state: Any
    losses: jax.Array
    grad_norms: jax.Array
    count: jax.Array  # type: ignore[assignment]
    is_skipped: jax.Array


def with_empty_history(inner_state: Any, interval: int) -> SpikeState:
    """Returns an optimizer's state with room for so many steps, of which it has seen none."""
    losses, grad_norms = (jnp.zeros(interval, jnp.float32) for _ in range(2))
    return SpikeState(inner_state, losses, grad_norms, jnp.zeros((), jnp.int32), jnp.array(False))


def skipping_spikes(
    optimizer: optax.GradientTransformation, interval: int, deviations: float
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer, made to skip spikes. Its `update` takes `value` and `grad_norm`.

    A spike is so many standard deviations above the mean of the last `interval` steps. It joins
    the history too, so a lasting rise soon counts as normal. Skipping begins at half an interval.
    """
    inner = optax.with_extra_args_support(optimizer)

    def update(
        grads: optax.Updates, state: Any, params: Any = None, **measured: Any
    ) -> tuple[optax.Updates, SpikeState]:
        loss, grad_norm, count = measured["value"], measured["grad_norm"], state.count
        is_spike = functools.partial(_is_spike, jnp.minimum(count, interval), deviations)
        skip = is_spike(loss, state.losses) | is_spike(grad_norm, state.grad_norms)
        skip &= count + 1 >= max(2, interval // 2)
        # Not a `cond`, which would need all the moments at once, even those that are offloaded.
        updates, inner_state = inner.update(grads, state.inner_state, params, **measured)
        return jax.tree.map(lambda x: jnp.where(skip, 0, x), updates), SpikeState(
            jax.tree.map(functools.partial(jnp.where, skip), state.inner_state, inner_state),
            state.losses.at[count % interval].set(loss),
            state.grad_norms.at[count % interval].set(grad_norm),
            count + 1,
            skip,
        )

    return optax.GradientTransformationExtraArgs(
        lambda params: with_empty_history(inner.init(params), interval), update
    )


def _is_spike(
    known: jax.Array, deviations: float, value: jax.Array, history: jax.Array
) -> jax.Array:
    """Compares a value with the first `known` of a history, by its sample standard deviation."""
    # Clipped norms are often all equal. Their differences are exactly 0, where a mean is rounded.
    rises, is_known = value - history, jnp.arange(len(history)) < known
    mean = rises.sum(where=is_known) / jnp.maximum(1, known)
    variance = jnp.square(rises - mean).sum(where=is_known) / jnp.maximum(1, known - 1)
    return mean > deviations * jnp.sqrt(variance)


def find(opt_state: Any) -> SpikeState | None:
    """Returns the `SpikeState` inside an optimizer's state, if it has one."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, SpikeState))
    return next((node for node in nodes if isinstance(node, SpikeState)), None)


def updates_made(opt_state: Any, steps_made: jax.Array) -> jax.Array:
    """Returns the optimizer's place in its schedule, which each skipped step holds back by one."""
    state = find(opt_state)
    counts = optax.tree.get_all_with_path(state.inner_state, "count") if state else []
    return counts[0][1] if counts else steps_made
