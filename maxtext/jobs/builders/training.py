"""Builds the optimizer, its learning rate schedule and the `StepConfig` from the config."""

import dataclasses
import logging
from collections.abc import Callable, Collection

import optax
from jax.sharding import Mesh

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.jobs.builders import batches
from maxtext.jobs.builders.trained import trained_paths
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Role
from maxtext.training import state
from maxtext.training.balancing import Balancing
from maxtext.training.optimizers import adam, masked, muon, spikes
from maxtext.training.optimizers.schedule import Schedule, WarmupCosine, WarmupStableDecay
from maxtext.training.step import StepConfig

# By `opt_type`.
_OPTIMIZERS: dict[str, Callable[[Config, Model, optax.Schedule], optax.GradientTransformation]] = {
    "adamw": lambda c, model, schedule: adam.adamw(_adam_config(c, schedule)),
    "adam_pax": lambda c, model, schedule: adam.adam_pax(_adam_config(c, schedule)),
    "muon": lambda c, model, schedule: muon.muon(_muon_config(c, schedule), model),
    "sgd": lambda c, model, schedule: optax.sgd(schedule),
}
# The keys that decide which arrays the optimizer's state has, and so a checkpoint too.
STATE_KEYS = "opt_type", "trainable_parameters_mask", "lora.train_embeddings"
log = logging.getLogger(__name__)


def given_steps(c: Config) -> int:
    """Returns the number of steps that the keys set, or -1 if the size of the data decides it."""
    return c.steps if c.steps > 0 else c.learning_rate_schedule_steps


def optimizer(c: Config, model: Model, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Returns the optimizer that opt_type names, with this learning rate."""
    return _OPTIMIZERS[c.opt_type](c, model, schedule)


def with_options(c: Config, chosen: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps an optimizer for skip_step_on_spikes and trainable_parameters_mask, if they are set."""
    if c.skip_step_on_spikes:
        chosen = spikes.skipping_spikes(chosen, c.skip_step_interval, c.skip_step_scaling_factor)
    return masked.nested(chosen) if c.trainable_parameters_mask else chosen


def step_config(c: Config, model: Model, mesh: Mesh, steps: int) -> StepConfig:
    """Returns the config of the step, for a run of so many steps."""
    schedule, trained = _schedule(c, steps), trained_paths(c, model)
    _warn_of_idle_steps(schedule, steps)
    shard_optimizer = c.shard_optimizer_over_data and c.opt_type != "sgd"
    if shard_optimizer:
        _log_shares(model, mesh, trained)
    return StepConfig(
        steps,
        schedule,
        clip_norm=c.gradient_clipping_threshold,
        microbatches=batches.microbatches(c, mesh),
        offload_optimizer=c.optimizer_memory_host_offload,
        dropout_seed=c.init_weights_seed,
        trained=trained,
        shard_optimizer=shard_optimizer,
        grad_dtype=c.grad_dtype if c.weight_dtype == "float32" else "float32",
        balancing=_balancing(c, model, trained),
    )


def _balancing(c: Config, model: Model, trained: Collection[str] | None) -> Balancing:
    """Returns the update rule of the routers' biases. Raises UserError if any of them is frozen."""
    biases = {}
    for path in sorted(params.with_role(model.weights, Role.BALANCE)):
        if (at := model.stacking.locate(path)) and (trained is None or path in trained):
            biases[path] = at.layers
        elif c.routed_bias_update_rate:
            raise UserError(
                f"routed_bias_update_rate={c.routed_bias_update_rate:g} would move {path}, which "
                "trainable_parameters_mask freezes; set routed_bias_update_rate=0"
            )
    return Balancing(biases, c.routed_bias_update_rate)


def _schedule(c: Config, steps: int) -> Schedule:
    length = c.learning_rate_schedule_steps if c.learning_rate_schedule_steps > 0 else steps
    shared = c.learning_rate, length, c.warmup_steps_fraction, c.learning_rate_final_fraction
    if c.lr_schedule_type == "wsd":
        return WarmupStableDecay(*shared, c.wsd_decay_steps_fraction, c.wsd_decay_style)
    return WarmupCosine(*shared)


def _warn_of_idle_steps(schedule: Schedule, steps: int) -> None:
    """Warns of steps with a learning rate of 0, other than the usual first and last ones."""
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


def _log_shares(model: Model, mesh: Mesh, trained: Collection[str] | None) -> None:
    """Logs how shard_optimizer_over_data splits the optimizer's state on this mesh."""
    if (copies := mesh.shape["data"]) == 1:
        log.info("Unused, as the mesh has one copy of the model: shard_optimizer_over_data")
        return
    leaves = params.flatten(state.trained_part(model.abstract_params(mesh), trained)["params"])
    whole = [
        path
        for path, leaf in leaves.items()
        if state.moment_sharding(leaf, over_data=True).is_equivalent_to(leaf.sharding, leaf.ndim)
    ]
    log.info("The optimizer's moments are split among the %d copies of the model", copies)
    if whole:
        share = sum(leaves[path].size for path in whole) / sum(x.size for x in leaves.values())
        log.warning(
            f"Each copy keeps {share:.1%} of the moments whole, as data={copies} divides no "
            f"dimension of their shards. The largest is {max(whole, key=lambda x: leaves[x].size)}"
        )


def _muon_config(c: Config, schedule: optax.Schedule) -> muon.MuonConfig:
    return muon.MuonConfig(
        dataclasses.replace(_adam_config(c, schedule), undecayed=()),
        beta=c.muon_beta,
        weight_decay=c.muon_weight_decay,
        consistent_rms=c.muon_consistent_rms,
        stack_layers=not c.optimizer_memory_host_offload,
        over_data=c.shard_optimizer_over_data,
    )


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
