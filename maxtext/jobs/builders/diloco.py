"""Turns a job into one of DiLoCo's, if the keys ask for that."""

import dataclasses
import logging

from jax.sharding import Mesh

from maxtext.configs.rules import diloco as rules
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.jobs.builders import devices
from maxtext.run.config import MakeHook
from maxtext.run.diloco_job import DilocoJob
from maxtext.run.job import Job
from maxtext.training.diloco import AXIS, DilocoConfig
from maxtext.training.loop import CompletedStep, Hook

log = logging.getLogger(__name__)


def with_replicas(c: Config, job: Job) -> Job:
    """Returns the job with DiLoCo's outer optimizer, or as it is without enable_diloco."""
    if not c.enable_diloco:
        return job
    outer = DilocoConfig(rules.interval(c), c.diloco_outer_lr, c.diloco_outer_momentum)
    if c.enable_streaming_diloco:
        outer = dataclasses.replace(
            outer,
            fragments=rules.fragments(c),
            sequential=c.use_sequential_layers,
            delay=c.num_communication_overlapping_steps,
            kept=c.communication_overlapping_alpha,
        )
    if outer.fragments > (layers := job.model.config.layers) + 1:
        raise UserError(
            f"num_diloco_fragments={outer.fragments} would leave some empty, as the model has "
            f"{layers} layers; take {layers + 1} or fewer"
        )
    log.info("DiLoCo: %s", describe(outer, job.mesh.shape[AXIS]))
    if lacking := _lacking(outer, job.step.steps):
        log.warning(f"With steps={job.step.steps}, {lacking}")
    fields = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
    return DilocoJob(**fields, outer=outer)


def state_keys(c: Config) -> list[str]:
    """Returns the keys that decide which arrays a checkpoint holds for the replicas."""
    keys = ["enable_diloco", "ici_diloco_parallelism", "dcn_diloco_parallelism"]
    keys += ["enable_streaming_diloco", "num_diloco_fragments"]
    if c.enable_diloco:  # Any other run's state is converted when these change.
        keys += ["scan_layers", "skip_step_on_spikes", "skip_step_interval"]
    return keys


def settled_keys(c: Config, mesh: Mesh) -> dict[str, int]:
    """Returns the numbers of replicas with no -1, for checkpoints to record."""
    if not c.enable_diloco:
        return {}
    within, across = devices.within_and_across(c, mesh, AXIS)
    return {"ici_diloco_parallelism": within, "dcn_diloco_parallelism": across}


def hooks(job: Job) -> list[MakeHook]:
    """Returns a hook that warns if a run ends early, and between two outer updates."""
    if not isinstance(job, DilocoJob):
        return []

    def warn(done: CompletedStep) -> None:
        is_early = done.is_last and done.step + 1 < job.step.steps
        if is_early and (lacking := _lacking(job.outer, done.step + 1)):
            log.warning(f"The run ends after {done.step + 1} steps, and {lacking}")

    return [lambda run: Hook.on_metrics(warn)]


def describe(outer: DilocoConfig, replicas: int) -> str:
    """Returns what is combined and when, for a line of the log."""
    what = f"one of {outer.fragments} fragments" if outer.fragments > 1 else "their weights"
    return f"{replicas} replica(s) combine {what} every {outer.interval} step(s)"


def _lacking(outer: DilocoConfig, steps: int) -> str:
    """Says what the outer weights lack after so many steps; nothing if they have just moved."""
    if steps < outer.period:
        return (
            "the outer weights, which evaluation and export use, are still wholly or partly the "
            f"first ones, as a period has {outer.period} steps. Lower diloco_sync_period"
        )
    if left := steps % outer.interval:
        return (
            f"the last {left} follow the last outer update, so evaluation and export do not see "
            f"them. A multiple of {outer.interval} steps would lose none"
        )
    return ""
