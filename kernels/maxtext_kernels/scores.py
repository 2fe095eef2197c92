"""Turns the dot products of queries and keys into scores, by the scale and the soft cap.

All of the kernels that are written in JAX share these functions.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from maxtext_kernels.operands import Options


def unit(options: Options) -> float:
    """Returns what `capped` dots are multiplied by to give scores.

    It is kept apart so that a kernel can fuse it with the softmax's own multiplication.
    """
    return options.soft_cap or options.scale


def capped(
    dots: jax.Array, options: Options, tanh: Callable[[jax.Array], jax.Array] = jnp.tanh
) -> jax.Array:
    """Returns the scores divided by `unit(options)`. With no cap, those are the dots unchanged."""
    return tanh(dots * (options.scale / options.soft_cap)) if options.soft_cap else dots


def through_cap(d_scores: jax.Array, capped_dots: jax.Array, options: Options) -> jax.Array:
    """Returns the gradient of the scaled dots, from that of the scores.

    `capped_dots` are from `capped`. They may have been masked with -inf, which gives 0.
    """
    if not options.soft_cap:
        return d_scores
    return d_scores * jnp.maximum(1 - capped_dots * capped_dots, 0.0)
