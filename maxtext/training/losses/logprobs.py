"""Differentiable log-probabilities, on which any new loss is plain `jax.numpy`."""

import jax

from maxtext.models.model import Output
from maxtext.training.losses import cross_entropy, tiled_logits


@jax.custom_vjp
def token_logprobs(output: Output, targets: jax.Array) -> jax.Array:
    """Returns the float32 log-probability [B, T] of each slot's target, [B, T].

    The logits exist only in tiles, in both passes. The backward pass makes them again, so it costs
    one more matmul with the head than `cross_entropy.summed_loss`. Padding gets a value too: give
    it no weight.
    """
    return -tiled_logits.per_token(cross_entropy.tile, [output], targets, 0.0)["loss"][..., 0]


def _forward(output: Output, targets: jax.Array) -> tuple[jax.Array, tuple[Output, jax.Array]]:
    return token_logprobs(output, targets), (output, targets)


def _backward(residuals: tuple[Output, jax.Array], cotangent: jax.Array) -> tuple[Output, None]:
    # A log-probability is minus the cross entropy, so the cotangent is a signed weight of that.
    output, targets = residuals
    _, gradient = tiled_logits.with_gradient(cross_entropy.tile, [output], targets, 0.0, -cotangent)
    return gradient, None


token_logprobs.defvjp(_forward, _backward)
