"""Fits stored weights to a model that has more: new LoRA adapters, or new tokens."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from maxtext.checkpoints.finite import require_finite
from maxtext.checkpoints.source import WeightSource
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.models import init, params
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Additions:
    """What a model has that its source lacks.

    Attributes:
      adapters: LoRA's matrices, if the model has any, are made from `seed` and not read.
      tokens_of: the embedding and the head get rows for the tokens that this tokenizer adds.
      seed: of the new adapters.
    """

    adapters: bool = False
    tokens_of: Tokenizer | None = None
    seed: int = 0


def load_parameters(source: WeightSource, model: Model, mesh: Mesh, additions: Additions) -> Tree:
    """Returns all of the model's parameters: those of the source, and the additions.

    Raises:
      UserError: if the stored weights do not fit, are damaged, or are not finite.
    """
    config, stored_model = model.config, model
    if additions.tokens_of:
        rows = min(source.vocab_size(config.vocab_size), config.vocab_size)
        stored_model = Model(dataclasses.replace(config, vocab_size=rows))
    weights = params.flatten(model.weights)
    new = params.with_role(model.weights, Role.ADAPTER) if additions.adapters else frozenset()
    stored = weights.keys() - new
    loaded = source.read(
        params.select(stored_model.weights, stored),
        params.select(stored_model.abstract_params(mesh), stored),
        model.stacking,
    )
    if not source.reads_only_finite:
        require_finite(loaded, source.name)
    log.info("Loaded the weights of %s", source.name)
    adapters = params.select(model.weights, new)
    made = init.initialize(adapters, model.stacking, additions.seed, config.weight_dtype, mesh)
    leaves = params.flatten(loaded) | params.flatten(made)
    if tokenizer := additions.tokens_of:
        for path in sorted(params.with_role(model.weights, Role.EMBEDDING, Role.HEAD)):
            weight = weights[path]
            like, axis = weight.abstract(config.weight_dtype, mesh), weight.axes.index("vocab")
            leaves[path] = _with_new_tokens(leaves[path], axis, like, tokenizer)
    return params.unflatten(leaves)


def _with_new_tokens(table: jax.Array, axis: int, like: Any, tokenizer: Tokenizer) -> jax.Array:
    """Returns the table grown along its vocabulary axis to the shape of `like`.

    A new tag's row is the mean of the rows that spell it without its brackets. Any other new row
    is the mean of all, which gives it a middling logit.
    """
    spellings = tokenizer.encode_marked([tag.strip("<>") for tag in tokenizer.new])

    def grown(table: jax.Array) -> jax.Array:
        old = jnp.moveaxis(table, axis, 0).astype(jnp.float32)
        extra = jnp.broadcast_to(old.mean(0), (like.shape[axis] - len(old), old.shape[1]))
        new = jnp.concatenate([old, extra])
        for row, spelling in zip(tokenizer.new.values(), spellings, strict=True):
            new = new.at[row].set(old[np.array(spelling)].mean(0))
        return jnp.moveaxis(new, 0, axis).astype(like.dtype)

    return jax.jit(grown, out_shardings=like.sharding)(table)
