"""Turns a job into one of DiLoCo's, if the keys ask for that."""

import dataclasses
import logging

from maxtext.configs.rules import diloco as rules
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.run.diloco_job import DilocoJob
from maxtext.run.job import Job
from maxtext.training.diloco import AXIS, DilocoConfig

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
    _warn_of_last_steps(outer, job.step.steps)
    fields = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
    return DilocoJob(**fields, outer=outer)


def state_keys(c: Config) -> list[str]:
    """Returns the keys that decide which arrays a checkpoint holds for the replicas."""
    keys = ["enable_diloco", "ici_diloco_parallelism", "dcn_diloco_parallelism"]
    keys += ["enable_streaming_diloco", "num_diloco_fragments"]
    if c.enable_diloco:  # Any other run's state is converted when these change.
        keys += ["scan_layers", "skip_step_on_spikes", "skip_step_interval"]
    return keys


def describe(outer: DilocoConfig, replicas: int) -> str:
    """Returns what is combined and when, for a line of the log."""
    what = f"one of {outer.fragments} fragments" if outer.fragments > 1 else "their weights"
    return f"{replicas} replica(s) combine {what} every {outer.interval} step(s)"


def _warn_of_last_steps(outer: DilocoConfig, steps: int) -> None:
    """Warns of steps at the end that the outer weights will lack altogether."""
    if left := steps % outer.interval:
        log.warning(
            f"The last {left} of steps={steps} follow the last outer update, so evaluation and "
            f"export will not see them. Make steps a multiple of {outer.interval}"
        )
    elif steps < outer.interval * outer.fragments:
        log.warning(
            f"steps={steps} ends before each fragment has been combined, so some of the outer "
            f"weights will be untrained. Make at least {outer.interval * outer.fragments}"
        )
