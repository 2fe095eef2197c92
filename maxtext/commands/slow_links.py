"""Describes, for `maxtext plan`, what a pipeline or DiLoCo sends between devices, and when."""

from collections.abc import Iterator

import jax.numpy as jnp

from maxtext.commands.footprint import Footprint, held, size
from maxtext.jobs.builders import diloco, pipeline
from maxtext.models.params import flatten
from maxtext.run.diloco_job import DilocoJob
from maxtext.run.job import Job
from maxtext.training.state import State, model_params


def describe(job: Job, state: State, measured: Footprint) -> Iterator[str]:
    """Yields the lines to print; none if the job uses neither. `state` is abstract."""
    if job.model.config.pipeline:
        yield from _of_pipeline(job, state, measured)
    if isinstance(job, DilocoJob):
        yield "DiLoCo"
        yield f"  {diloco.describe(job.outer, job.mesh.shape['diloco'])}"
        period, summed = job.outer.period, state["opt_state"].momentum
        yield f"  each device adds up {size(held(summed))} with the others in {period} step(s)"


def _of_pipeline(job: Job, state: State, measured: Footprint) -> Iterator[str]:
    config, shape, loader = job.model.config, job.mesh.shape, job.loader
    assert config.pipeline
    schedule = config.pipeline.schedule
    devices = job.mesh.size // (shape["diloco"] * shape["data"] * schedule.stages)
    yield "Pipeline"
    yield f"  {pipeline.describe(config)}"
    yield (
        f"  a stage is {devices:,} device(s), with {size(devices * measured.weights)} of weights "
        f"and {size(devices * measured.total)} in all"
    )
    # Each shard of `tensor` has all of a row's width.
    tokens = loader.batch_rows * loader.length * shape["tensor"] * schedule.stages / job.mesh.size
    sent = tokens * config.width * jnp.dtype(config.dtype).itemsize
    sent /= job.step.microbatches * schedule.microbatches
    yield f"  each device sends {size(sent)} in each of {schedule.ticks} ticks, in both passes"
    if schedule.repeats > 1 or not config.stores_layers_by_stage:
        stacks = job.model.pipelined
        share = config.pipeline.all_cycles / len(stacks[0].layers)
        of_group = [
            leaf
            for path, leaf in flatten(model_params(state)).items()
            if (at := job.model.stacking.locate(path)) and at.stack in stacks
        ]
        yield f"  and trades {size(held(of_group) * share)} of weights, once in each pass"
