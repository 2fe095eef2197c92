"""Cross entropy, with z-loss. Its gradient is computed in the same pass as its value."""

import jax
import jax.numpy as jnp

from maxtext.models.model import Output
from maxtext.parallel.matmul import on_single_cpu
from maxtext.training.losses import tiled_logits
from maxtext.training.losses.tiled_logits import Values, Weighting
from maxtext.training.losses.vocabulary import ShardedVocabulary
from maxtext_kernels import cpu_rowwise


def summed_loss(output: Output, targets: jax.Array, weights: jax.Array, z: float) -> Values:
    """Returns the weighted sums "loss" and "z_loss", for targets and weights of [B, T].

    A token's loss is its cross entropy + z * logsumexp^2. "z_loss" is the second term alone. It is
    only for reports, and has no gradient. Weights may be negative.
    """
    return tiled_logits.summed(tile, [output], targets, z, weights)


def tile(
    vocabulary: ShardedVocabulary,
    logits: list[jax.Array],
    targets: jax.Array,
    z: jax.Array,
    weighting: Weighting,
) -> tuple[Values, jax.Array]:
    """Returns the losses of one tile of tokens, and their gradient. See `TileFunction`."""
    (own,) = logits
    if on_single_cpu():
        results = cpu_rowwise.cross_entropy(own, targets, weighting.weights, z, weighting.dtype)
        logsumexp, of_target, d_logits = results[0][:, None], results[1][:, None], results[2]
    else:
        logsumexp, of_target = vocabulary.logsumexp(own), vocabulary.take(own, targets[:, None])
        is_target = vocabulary.ids() == targets[:, None]
        d_logits = weighting(jnp.exp(own - logsumexp) * (1 + 2 * z * logsumexp) - is_target)
    z_loss = z * logsumexp**2
    return {"loss": logsumexp - of_target + z_loss, "z_loss": z_loss}, d_logits
