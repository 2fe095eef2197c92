"""Makes an unscanned block finish offloading its activations before the next block starts.

Under a scan, the end of each iteration does that. Without a scan, XLA's GPU scheduler delays the
copies to the host until the backward pass, and then they free no memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from maxtext.models.block import Aux
from maxtext.models.stack import RunSegment, Segment


def run_and_wait(
    run: RunSegment, segment: Segment, x: jax.Array
) -> tuple[jax.Array, Sequence[Aux]]:
    """Returns what `run` does. Under differentiation, its output waits for its host residuals."""

    def plain(params: Any, contexts: Any, x: jax.Array) -> tuple[jax.Array, Sequence[Aux]]:
        return run(dataclasses.replace(segment, params=params, contexts=contexts), x)

    def forward(*arguments: Any) -> tuple[Any, Any]:
        (y, results), backward = jax.vjp(plain, *arguments)
        residuals, structure = jax.tree.flatten(backward)
        on_host = {i: value for i, value in enumerate(residuals) if _is_on_host(value)}
        y, on_host = jax.lax.optimization_barrier((y, on_host))
        residuals = [on_host.get(i, value) for i, value in enumerate(residuals)]
        return (y, results), jax.tree.unflatten(structure, residuals)

    waiting = jax.custom_vjp(plain)
    waiting.defvjp(forward, lambda backward, cotangents: backward(cotangents))
    return waiting(segment.params, segment.contexts, x)


def _is_on_host(x: jax.Array) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host
