"""Logs the steps that skip_step_on_spikes skips, and lets a resumed run change those settings."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.optimizers import masked, spikes
from maxtext.training.state import State

log = logging.getLogger(__name__)


def logging_hook() -> Hook:
    """Returns a hook that warns of each step that was skipped."""

    def hook(done: CompletedStep) -> None:
        if done.metrics.get(spikes.SKIPPED):
            log.warning(
                f"Skipped the update of step {done.step}: its loss ({done.metrics['loss']:.3f}) or "
                f"its gradient norm ({done.metrics['grad_norm']:.3f}) is a spike"
            )

    return Hook.on_metrics(hook)


def stored_interval(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Returns the length of the history among a checkpoint's arrays, or 0 if it has none."""
    return next((shape[-1] for path, shape in shapes.items() if path.endswith("/grad_norms")), 0)


def interval_of(state: State) -> int:
    """Returns the length of a state's history, or 0 if it has none."""
    found = spikes.find(state["opt_state"])
    return found.losses.shape[-1] if found else 0


def with_interval(state: State, interval: int) -> State:
    """Returns a real or abstract state with an empty history of this length, or none for 0.

    The weights and the optimizer's own state stay as they are.
    """
    step = state["step"]

    def like_step(x: jax.Array) -> Any:
        if isinstance(step, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=step.sharding)
        return jax.device_put(x, step.sharding)

    def replaced(old: Any) -> Any:
        inner = old.inner_state if isinstance(old, spikes.SpikeState) else old
        if not interval:
            return inner
        history = jax.tree.map(like_step, spikes.with_empty_history(None, interval))
        return history._replace(inner_state=inner)

    return state | {"opt_state": masked.map_inner(replaced, state["opt_state"])}


def warn_of_new_interval(old: int, new: int) -> None:
    """Says what becomes of a checkpoint's history. An interval of 0 stands for no skipping."""
    if not new:
        change = "skip_step_on_spikes is now off, so the history of losses is dropped"
    else:
        cause = f"skip_step_interval was {old}" if old else "skip_step_on_spikes was off"
        change = f"{cause}, so the history of losses starts empty, and skipping begins "
        change += f"{max(2, new // 2) - 1} steps from now"
    log.warning("The optimizer goes on as it was saved. %s", change)
