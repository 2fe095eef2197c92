"""Cross entropy, with z-loss. Its gradient is made in the same pass as its value."""

import jax
import jax.numpy as jnp

from maxtext.models.model import Output
from maxtext.training.losses import tiled_logits
from maxtext.training.losses.tiled_logits import Values
from maxtext.training.losses.vocabulary import ShardedVocabulary


def summed_loss(output: Output, targets: jax.Array, weights: jax.Array, z: float) -> Values:
    """Returns the sums over targets and weights [B, T] of "loss" and "z_loss".

    The loss is cross entropy + z * logsumexp^2, and the z-loss, which has no gradient of its own,
    is its second term. Weights may be negative.
    """
    return tiled_logits.summed(tile, [output], targets, z, weights)


def tile(
    vocabulary: ShardedVocabulary, logits: list[jax.Array], targets: jax.Array, z: jax.Array
) -> tuple[Values, jax.Array]:
    """The `TileFunction` of that loss."""
    (own,), targets = logits, targets[:, None]
    logsumexp = vocabulary.logsumexp(own)
    z_loss = z * logsumexp**2
    d_logits = jnp.exp(own - logsumexp) * (1 + 2 * z * logsumexp) - (vocabulary.ids() == targets)
    return {"loss": logsumexp - vocabulary.take(own, targets) + z_loss, "z_loss": z_loss}, d_logits
