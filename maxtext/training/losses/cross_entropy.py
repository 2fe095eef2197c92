"""Cross entropy, with z-loss."""

import jax
import jax.numpy as jnp

from maxtext.models.model import Output
from maxtext.training.losses import tiled_logits
from maxtext.training.losses.tiled_logits import ShardedVocabulary, Values


def token_losses(output: Output, targets: jax.Array) -> jax.Array:
    """[B, T], with no gradient."""
    return tiled_logits.per_token(_tile, [output], targets, 0.0)["loss"][..., 0]


def summed_loss(output: Output, targets: jax.Array, weights: jax.Array, z: float) -> Values:
    """The "loss" is cross entropy + z * logsumexp^2, and the "z_loss" its second term."""
    return tiled_logits.summed(_tile, [output], targets, z, weights)


def _tile(
    vocabulary: ShardedVocabulary, logits: list[jax.Array], targets: jax.Array, z: jax.Array
) -> tuple[Values, jax.Array]:
    (own,), targets = logits, targets[:, None]
    logsumexp = vocabulary.logsumexp(own)
    z_loss = z * logsumexp**2
    d_logits = jnp.exp(own - logsumexp) * (1 + 2 * z * logsumexp) - (vocabulary.ids() == targets)
    return {"loss": logsumexp - vocabulary.take(own, targets) + z_loss, "z_loss": z_loss}, d_logits
