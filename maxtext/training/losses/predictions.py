"""How well each target is predicted: its cross entropy, and whether it is the likeliest token."""

import jax
import jax.numpy as jnp

from maxtext.models.model import Output
from maxtext.training.losses import cross_entropy, tiled_logits
from maxtext.training.losses.tiled_logits import Values, Weighting
from maxtext.training.losses.vocabulary import ShardedVocabulary


def per_token(output: Output, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each target's float32 log-probability, and whether greedy decoding would choose it.

    All three are [B, T]. Neither result has a gradient.
    """
    values = tiled_logits.per_token(_tile, [output], targets, 0.0)
    return -values["loss"][..., 0], values["correct"][..., 0] != 0


def summed(output: Output, targets: jax.Array, weights: jax.Array, z: float) -> Values:
    """Returns the sums of `cross_entropy.summed_loss`, and "correct", from one pass over the head.

    "correct" is the weight, without its sign, of the targets that are the likeliest token. No sum
    has a gradient.
    """
    values = tiled_logits.per_token(_tile, [output], targets, z)
    by_name = {name: abs(weights) if name == "correct" else weights for name in values}
    # What has no weight counts 0, even a NaN.
    return {
        name: jnp.where(weights != 0, x[..., 0] * by_name[name], 0).sum()
        for name, x in values.items()
    }


def _tile(
    vocabulary: ShardedVocabulary,
    logits: list[jax.Array],
    targets: jax.Array,
    z: jax.Array,
    weighting: Weighting,
) -> tuple[Values, jax.Array]:
    values, d_logits = cross_entropy.tile(vocabulary, logits, targets, z, weighting)
    (own,), targets = logits, targets[:, None]
    of_target = vocabulary.take(own, targets)
    # Of equal logits the first wins, as in an argmax.
    beats_it = jnp.where(vocabulary.ids() < targets, own >= of_target, own > of_target)
    return values | {"correct": 1 - vocabulary.max(beats_it.astype(jnp.float32))}, d_logits
