"""Differentiable log-probabilities, on which any new loss is plain `jax.numpy`."""

import jax

from maxtext.models.model import Output
from maxtext.training.losses import cross_entropy, tiled_logits


@jax.custom_vjp
def token_logprobs(
    output: Output, targets: jax.Array, wanted: jax.Array | None = None
) -> jax.Array:
    """Returns the float32 log-probability [B, T] of each slot's target, [B, T].

    The logits exist only in tiles, in both passes. The backward pass makes them again, so it costs
    one more matmul with the head than `cross_entropy.summed_loss`.

    Args:
      output: the model's.
      targets: token ids.
      wanted: bool [B, T]. The other slots get 0, and cost no logits. Without it padding gets a
        value too: give it no weight.
    """
    values = tiled_logits.per_token(cross_entropy.tile, [output], targets, 0.0, wanted)
    return -values["loss"][..., 0]


_Inputs = tuple[Output, jax.Array, jax.Array | None]


def _forward(
    output: Output, targets: jax.Array, wanted: jax.Array | None
) -> tuple[jax.Array, _Inputs]:
    return token_logprobs(output, targets, wanted), (output, targets, wanted)


def _backward(inputs: _Inputs, cotangent: jax.Array) -> tuple[Output, None, None]:
    # A log-probability is minus the cross entropy, so the cotangent is a signed weight of that.
    output, targets, wanted = inputs
    weights = -cotangent if wanted is None else -cotangent * wanted
    _, gradient = tiled_logits.with_gradient(
        cross_entropy.tile, [output], targets, 0.0, weights, wanted
    )
    return gradient, None, None


token_logprobs.defvjp(_forward, _backward)
