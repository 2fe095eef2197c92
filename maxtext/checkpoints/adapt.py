"""Loads stored weights into a model that has more than they do.

The additions are LoRA's adapters, freshly initialised or restored, and rows of the embedding and
the head for new tokens.
"""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from maxtext.checkpoints import reading
from maxtext.checkpoints.adapters.base_check import check_base
from maxtext.checkpoints.adapters.stored import StoredAdapter
from maxtext.checkpoints.source import WeightSource
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.models import init, params
from maxtext.models.architecture import Architecture
from maxtext.models.model import Model
from maxtext.models.params import EMBEDDING, Leaves
from maxtext.models.weights import Role, Tree

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Additions:
    """What a model has that its source lacks.

    Attributes:
      adapters: LoRA's matrices, if the model has any, are not read from the source.
      tokens_of: the embedding and the head get rows for the tokens that this tokenizer adds.
      seed: of new adapters.
      restored: a stored adapter to load in place of new ones, with the model's architecture keys.
    """

    adapters: bool = False
    tokens_of: Tokenizer | None = None
    seed: int = 0
    restored: tuple[StoredAdapter, Architecture] | None = None


def load_parameters(source: WeightSource, model: Model, mesh: Mesh, additions: Additions) -> Tree:
    """Returns all of the model's parameters: those of the source, and the additions.

    Raises:
      UserError: if the stored weights do not fit, are damaged, or are not finite.
    """
    config, stored_model = model.config, model
    if additions.tokens_of or additions.restored:
        rows = min(source.vocab_size(config.vocab_size), config.vocab_size)
        stored_model = Model(dataclasses.replace(config, vocab_size=rows))
    weights, leaves = params.flatten(model.weights), {}
    if additions.restored:
        leaves = _read_adapter(*additions.restored, source, stored_model, mesh)
    elif additions.adapters:
        new = params.select(model.weights, params.with_role(model.weights, Role.ADAPTER))
        made = init.initialize(new, model.stacking, additions.seed, config.weight_dtype, mesh)
        leaves = params.flatten(made)
    rest = weights.keys() - leaves.keys()
    leaves |= reading.read(source, stored_model, mesh, rest, has_adapters=not additions.adapters)
    log.info("Loaded the weights of %s", source.name)
    if additions.restored:
        check_base(additions.restored[0], source, model, leaves)
        log.info("Loaded the adapter %s", additions.restored[0].name)
    for path in sorted(params.with_role(model.weights, Role.EMBEDDING, Role.HEAD)):
        like, axis = (
            weights[path].abstract(config.weight_dtype, mesh),
            weights[path].axes.index("vocab"),
        )
        if additions.tokens_of:
            leaves[path] = _with_new_tokens(leaves[path], axis, like, additions.tokens_of)
        elif (rows := leaves[path].shape[axis]) != config.vocab_size:
            raise UserError(
                f"vocab_size={config.vocab_size} does not fit the weights, which have {rows} "
                "tokens; remove the key"
            )
    return params.unflatten(leaves)


def _read_adapter(
    adapter: StoredAdapter, keys: Architecture, base: WeightSource, model: Model, mesh: Mesh
) -> Leaves:
    def base_table(path: str) -> Leaves:
        own = reading.with_tables_of(base, model)
        return reading.read(base, own, mesh, [EMBEDDING if own.config.head.tied else path])

    return adapter.read(model, keys, mesh, base_table)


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
