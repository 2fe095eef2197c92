"""Nests the optimizer's state as MaxText's checkpoints do under trainable_parameters_mask.

Nothing here freezes a weight. `StepConfig.trained` does that, before any gradient is taken.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

_TRAINED = "trainable"


def nested(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns the optimizer, with its state at inner_states/trainable/inner_state."""
    return optax.partition(
        {_TRAINED: optimizer, "frozen": optax.set_to_zero()},
        lambda params: jax.tree.map(lambda _: _TRAINED, params),
    )


def map_inner(function: Callable[[Any], Any], opt_state: Any) -> Any:
    """Returns the state with a function applied to what `nested` wraps, or else to all of it."""
    if not (isinstance(opt_state, optax.PartitionState) and _TRAINED in opt_state.inner_states):
        return function(opt_state)
    inner = optax.MaskedState(function(opt_state.inner_states[_TRAINED].inner_state))
    return optax.PartitionState({**opt_state.inner_states, _TRAINED: inner})
