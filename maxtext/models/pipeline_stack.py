"""Runs a segment of the stack with pipeline parallelism, with either NNX's or Linen's blocks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.models import remat
from maxtext.models.block import Aux, Block, declared_weights
from maxtext.models.config import ModelConfig
from maxtext.models.layers.base import Context
from maxtext.models.stack import Segment
from maxtext.models.weights import LAYER_AXIS, Tree, Weight
from maxtext.parallel import pipeline

RunWithConfig = Callable[[ModelConfig, Segment, jax.Array], tuple[jax.Array, Sequence[Aux]]]


def run_segment(
    config: ModelConfig, run: RunWithConfig, context: Context, segment: Segment, x: jax.Array
) -> tuple[jax.Array, Sequence[Aux]]:
    """Returns a scanned segment's output for x, and each block's `Aux`.

    `run` is the `run_segment` of `nnx_stack` or `linen_stack`. `context` is the batch's, before any
    mixer has prepared it. Cycles that the pipeline does not take run after it, as a plain scan.
    """
    assert config.pipeline
    schedule, count = config.pipeline.schedule.for_rows(len(x)), config.pipeline.all_cycles
    piped, rest = _part(segment, slice(count)), _part(segment, slice(count, None))
    layer_axis = "layers" if config.stores_layers_by_stage else None

    def deal(stack: jax.Array, weight: Weight) -> jax.Array:
        names = layer_axis, *weight.axes
        return pipeline.deal(jnp.moveaxis(stack, LAYER_AXIS, 0), names, schedule)

    declared = tuple(
        declared_weights(Block(block, config.width, config.options)) for block in segment.blocks
    )
    weights = jax.tree.map(deal, piped.params, declared)
    run_stage = functools.partial(_run_stage, config, run, piped)
    x, results = pipeline.run(schedule, run_stage, weights, x, context)
    if not len(rest.layers[0]):
        return x, results
    x, more = run(config, rest, x)
    return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), results, list(more))


def _part(segment: Segment, cycles: slice) -> Segment:
    params = jax.tree.map(lambda stack: stack[:, cycles], segment.params)
    layers = tuple(own[cycles] for own in segment.layers)
    return dataclasses.replace(segment, params=params, layers=layers)


def _run_stage(
    config: ModelConfig,
    run: RunWithConfig,
    segment: Segment,
    weights: Sequence[Tree],
    sinks: Sequence[Tree],
    x: jax.Array,
    context: Context,
    repeat: jax.Array,
    is_at_work: jax.Array,
) -> tuple[jax.Array, Any, Sequence[Aux]]:
    """Runs one stage's blocks on a microbatch. With three arguments bound, it is a `RunStage`."""
    assert config.pipeline
    cycles, stages = config.pipeline.cycles, config.pipeline.schedule.stages
    context = dataclasses.replace(context, is_real=context.is_real & is_at_work)
    contexts = [block.mixer.prepare(context) for block in segment.blocks]
    first_cycle = (repeat * stages + pipeline.stage()) * cycles
    without_remat = dataclasses.replace(config, remat=None)

    def run_block(j: int, sink: Tree, x: jax.Array, cycle: jax.Array) -> tuple[Any, ...]:
        take = functools.partial(pipeline.take, index=repeat * cycles + cycle)
        taken = jax.tree.map(take, weights[j], sink)
        params, sink = jax.tree.transpose(jax.tree.structure(sink), None, taken)
        layer: Any = jnp.asarray(segment.layers[j])[first_cycle + cycle]
        alone = Segment((segment.blocks[j],), (params,), (contexts[j],), (layer,), is_in_scan=True)
        x, (aux,) = run(without_remat, alone, x)
        return x, sink, aux

    # The weights are taken inside the remat, or every tick would keep its own copy of them. So
    # there is one even where the policy is to keep everything.
    policy = config.remat or remat.policy("minimal", {})
    run_again = jax.checkpoint(run_block, policy=policy, prevent_cse=False, static_argnums=0)

    def run_cycle(carry: Any, cycle: jax.Array) -> tuple[Any, Sequence[Aux]]:
        (x, sinks), new_sinks, results = carry, [], []
        for j, sink in enumerate(sinks):
            x, sink, aux = run_again(j, sink, x, cycle)
            new_sinks.append(sink)
            results.append(aux)
        return (x, tuple(new_sinks)), results

    (x, sinks), results = jax.lax.scan(run_cycle, (x, sinks), jnp.arange(cycles))
    return x, sinks, results
