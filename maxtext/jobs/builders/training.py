"""Builds the optimizer and the step's config."""

import logging
from collections.abc import Callable

import optax
from jax.sharding import Mesh

from maxtext.configs.schema import Config
from maxtext.jobs.builders import batches
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Role
from maxtext.training.optimizers import adam
from maxtext.training.optimizers.schedule import WarmupCosine
from maxtext.training.step import StepConfig

# By `opt_type`.
_OPTIMIZERS: dict[str, Callable[[Config, optax.Schedule], optax.GradientTransformation]] = {
    "adamw": lambda c, schedule: adam.adamw(_adam_config(c, schedule)),
    "adam_pax": lambda c, schedule: adam.adam_pax(_adam_config(c, schedule)),
}
log = logging.getLogger(__name__)


def given_steps(c: Config) -> int:
    """Returns the steps of the whole run, or -1 if they are to follow from the data."""
    return c.steps if c.steps > 0 else c.learning_rate_schedule_steps


def optimizer(c: Config, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Returns the optimizer that opt_type names, with this learning rate."""
    return _OPTIMIZERS[c.opt_type](c, schedule)


def step_config(c: Config, model: Model, mesh: Mesh, steps: int) -> StepConfig:
    """Returns the config of the step, for a run of so many steps."""
    schedule = WarmupCosine(
        c.learning_rate,
        c.learning_rate_schedule_steps if c.learning_rate_schedule_steps > 0 else steps,
        c.warmup_steps_fraction,
        c.learning_rate_final_fraction,
    )
    _warn_of_idle_steps(schedule, steps)
    return StepConfig(
        steps,
        schedule,
        clip_norm=c.gradient_clipping_threshold,
        microbatches=batches.microbatches(c, mesh),
        offload_optimizer=c.optimizer_memory_host_offload,
        dropout_seed=c.init_weights_seed,
        trained=_trained_paths(c, model),
    )


def _warn_of_idle_steps(schedule: WarmupCosine, steps: int) -> None:
    """Warns of steps at a rate of 0, but for the warm-up's first and the cosine's last."""
    if not schedule.peak:
        log.warning("learning_rate=0, so no step changes the weights")
    elif steps > schedule.steps:
        log.warning(
            f"The learning rate is 0 from step {schedule.steps} on, so the last "
            f"{steps - schedule.steps:,} of steps={steps} change no weight. Raise "
            f"learning_rate_schedule_steps={schedule.steps}, or set it to -1 to follow steps"
        )
    elif steps == 1 and schedule.warmup_steps:
        log.warning(
            "The run's only step has a learning rate of 0, as it starts the warm-up, so it changes "
            "no weight. Raise steps, or set warmup_steps_fraction=0"
        )


def _trained_paths(c: Config, model: Model) -> frozenset[str] | None:
    if not model.config.options.lora_rank:
        return None
    # No adapter could teach the model the rows of the new tags.
    if c.parallel_threads or getattr(c, "lora.train_embeddings"):
        return params.with_role(model.weights, Role.ADAPTER, Role.EMBEDDING, Role.HEAD)
    return params.with_role(model.weights, Role.ADAPTER)


def _adam_config(c: Config, schedule: optax.Schedule) -> adam.AdamConfig:
    return adam.AdamConfig(
        schedule,
        b1=c.adam_b1,
        b2=c.adam_b2,
        eps=c.adam_eps,
        eps_root=c.adam_eps_root,
        weight_decay=c.adam_weight_decay,
        mu_dtype=c.mu_dtype or c.weight_dtype,
        undecayed=tuple(c.adamw_mask),
    )
