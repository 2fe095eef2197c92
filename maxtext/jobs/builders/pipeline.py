"""Builds a model's pipeline for the current mesh, and checks it against a step's rows."""

import logging

import jax

from maxtext.configs.rules import pipeline as rules
from maxtext.configs.schema import Config
from maxtext.errors import UserError, refuse
from maxtext.models.config import ModelConfig, Pipeline
from maxtext.parallel import axes
from maxtext.parallel.pipeline import AXIS, Schedule

log = logging.getLogger(__name__)


def pipeline(c: Config) -> Pipeline | None:
    """Returns None for one stage, or no layers. Raises UserError if the counts do not divide."""
    stages = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    if stages == 1 or not c.pipeline_parallel_layers:
        return None
    refuse(rules.uneven_microbatches(c, stages))
    group, repeats, cycles = rules.divide(c, stages)
    microbatches = max(stages, c.num_pipeline_microbatches)
    return Pipeline(Schedule(stages, repeats, microbatches), group, cycles)


def check_rows(config: ModelConfig, rows: int) -> None:
    """Raises UserError unless the rows of a pass divide into the microbatches, and logs them."""
    if not config.pipeline:
        return
    schedule = config.pipeline.schedule
    if schedule.for_rows(rows) != schedule:
        shards = axes.size(*axes.ROWS) // schedule.stages
        most, wanted = rows // shards, schedule.microbatches
        each = rules.divisors_around(wanted / schedule.stages, most // schedule.stages)
        nearest = rules.either([n * schedule.stages for n in each])
        raise UserError(
            f"num_pipeline_microbatches={wanted} does not divide the {most} rows that each "
            f"pipeline has at a time; take {nearest}, or change "
            "per_device_batch_size"
        )
    log.info("pipeline: %s", describe(config))
    if not config.remat:
        log.info("In a pipeline, remat_policy=none keeps what minimal does")


def describe(config: ModelConfig) -> str:
    """Returns the pipeline's counts and its bubble, for a line of the log."""
    assert config.pipeline
    schedule, group = config.pipeline.schedule, config.decoder.groups[config.pipeline.group]
    each = config.pipeline.cycles * len(group.cycle)
    outside = config.layers - config.pipeline.all_cycles * len(group.cycle)
    return (
        f"{schedule.stages} stages x {schedule.repeats} repeat(s) x {each} layer(s)"
        f"{f', and {outside} outside it' if outside else ''}; {schedule.microbatches} "
        f"microbatches; bubble {schedule.bubble:.1%}"
    )
