"""Warns when a job's data asks for special tokens that its frozen embedding and head never learnt.

A base model has rows for the tokens of chats, but pre-training never saw them. Those rows are then
zero, or alike, having all had the same gradient. No adapter can tell such tokens apart, so the
model cannot learn to end its turn.
"""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.data.loader import Loader
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.models import params
from maxtext.models.weights import Role, Tree
from maxtext.run.job import Job

# So much of the start of the data is searched.
_MAX_ROWS, _MAX_TOKENS = 2**12, 2**22
# A row is untrained if it is this near to zero, the mean or another row, in units of their spread.
_NEAR = 0.1
_NAMES_SHOWN = 8
log = logging.getLogger(__name__)


def warn_of_untrained_tokens(job: Job, values: Tree, tokenizer: Tokenizer) -> None:
    """Names the untrained tokens that the job predicts and cannot train. All processes call it."""
    weights, trained = job.model.weights, job.step.trained
    tables = params.with_role(weights, Role.EMBEDDING, Role.HEAD)
    if trained is None or tables <= trained:
        return
    tokens = np.intersect1d(_targets(job.loader), list(tokenizer.special.values()))
    if not tokens.size:
        return
    is_untrained = np.zeros(len(tokens), bool)
    for path in sorted(tables):
        axis = params.subtree(weights, path).axes.index("vocab")
        is_untrained |= np.asarray(_nearness(params.subtree(values, path), tokens, axis)) < _NEAR
    if names := [repr(tokenizer.name(token)) for token in tokens[is_untrained].tolist()]:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        cause, fix = "LoRA", "Add lora.train_embeddings=True"
        if not job.model.config.options.lora_rank:
            cause, fix = "trainable_parameters_mask", "Add 'token_embedder|logits_dense' to it"
        log.warning(
            f"The data trains on special tokens that look untrained in these weights: "
            f"{', '.join(names[:_NAMES_SHOWN])}{more}. {cause} leaves the embedding and the head "
            f"as they are, so the model may never learn to write them, or to end its turn. {fix}"
        )


def _targets(loader: Loader) -> np.ndarray:
    """Returns the tokens that have a weight in the loss of the data's first rows."""
    count = int(min(loader.rows.count, _MAX_ROWS, max(1, _MAX_TOKENS // loader.length)))

    def of_row(index: int) -> np.ndarray:
        batch = loader.rows.pack([loader.rows.row(index)], loader.length)
        return np.unique(batch.targets[batch.weights != 0])

    with ThreadPoolExecutor(loader.requests) as readers:
        return np.concatenate(list(readers.map(of_row, range(count))))


@functools.partial(jax.jit, static_argnames="axis", out_shardings=jax.P())
def _nearness(table: jax.Array, tokens: jax.Array, axis: int) -> jax.Array:
    """Returns how far each token's row is from the nearest of zero, the mean and another row.

    The unit is the root mean square distance of all rows from their mean.
    """
    rows = jnp.moveaxis(table, axis, 0).astype(jnp.float32)
    centred = rows - rows.mean(0)
    squares = jnp.square(centred).sum(1)
    products = jnp.matmul(centred[tokens], centred.T, precision="highest")
    distances = squares[tokens, None] + squares - 2 * products  # Squared.
    nearest = jnp.where(tokens[:, None] == jnp.arange(len(rows)), jnp.inf, distances).min(1)
    from_zero, from_mean = jnp.square(rows[tokens]).sum(1), squares[tokens]
    nearest = jnp.stack([nearest, from_zero, from_mean]).min(0)
    return jnp.sqrt(jnp.maximum(nearest, 0) / squares.mean())
