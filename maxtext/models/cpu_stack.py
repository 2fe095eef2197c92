"""Scans over the blocks on a single CPU device, without copying their weights.

A scan runs over the first axis, but stacked weights have their layers on the second. So with a
plain scan, XLA copies all of the weights before it, each layer's again in both passes, and all of
the gradients after it, which costs a tenth of a step. In this loop, a matmul reads its layer
directly from the stacked array, and the layer's gradient is written directly into the stacked one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.models.block import Aux, Block, declared_weights
from maxtext.models.config import ModelConfig
from maxtext.models.stack import RunSegment, Segment
from maxtext.models.weights import LAYER_AXIS, Role, Weight
from maxtext.parallel.matmul import LayerOfStack


def run_segment(
    config: ModelConfig, run_once: RunSegment, segment: Segment, x: jax.Array
) -> tuple[jax.Array, Sequence[Aux]]:
    """Returns a scanned segment's output for x, and each block's `Aux`.

    `run_once` runs one repeat of its cycle.
    """
    stacks, structure = jax.tree.flatten(jax.lax.stop_gradient(segment.params))
    blocks = [Block(block, config.width, config.options) for block in segment.blocks]
    weights = jax.tree.leaves([declared_weights(block) for block in blocks])

    def turn(carry: Any, repeat_and_layers: Any) -> tuple[Any, Sequence[Aux]]:
        (x, totals), (repeat, layers) = carry, repeat_and_layers
        own, new_totals = [], []
        for stack, total, weight in zip(stacks, totals, weights, strict=True):
            layer, total = _take(stack, total, repeat)
            in_place = _is_read_in_place(weight, config)
            own.append(LayerOfStack(layer, stack, repeat) if in_place else layer)
            new_totals.append(total)
        params = jax.tree.unflatten(structure, own)
        x, results = run_once(dataclasses.replace(segment, params=params, layers=layers), x)
        return (x, new_totals), results

    repeats = jnp.arange(len(segment.layers[0]))
    start = x, jax.tree.leaves(segment.params)
    (x, _), results = jax.lax.scan(turn, start, (repeats, segment.layers), unroll=config.unroll)
    return x, results


def _is_read_in_place(weight: Weight, config: ModelConfig) -> bool:
    """Returns whether a matmul can read this weight directly from its stacked array.

    It cannot read a kernel with several input axes so, as its rows are not evenly spaced.
    """
    if weight.dtype:  # It is quantised, and is cut from its stack where it is widened.
        return True
    is_of_dense_layer = weight.role in (Role.MATRIX, Role.ADAPTER)
    is_supported = weight.is_of_experts or (is_of_dense_layer and weight.inputs == 1)
    return is_supported and not config.options.quantization


@jax.custom_vjp
def _take(stack: jax.Array, total: jax.Array, repeat: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one layer of the stack, and `total` as it is.

    `total` is the stack again, carried through the loop for its gradient alone. The backward pass
    carries that gradient the other way, and so each turn can write its own layer into it.
    """
    return jax.lax.dynamic_index_in_dim(stack, repeat, LAYER_AXIS, keepdims=False), total


def _put(repeat: jax.Array, cotangents: Any) -> tuple[None, jax.Array, None]:
    d_layer, d_total = cotangents
    return None, jax.lax.dynamic_update_index_in_dim(d_total, d_layer, repeat, LAYER_AXIS), None


_take.defvjp(lambda stack, total, repeat: (_take(stack, total, repeat), repeat), _put)
