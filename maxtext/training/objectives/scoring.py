"""The log-probabilities of a batch's answers, under the model and under its reference."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from maxtext.data import answers
from maxtext.data.batch import Batch
from maxtext.models import params as trees
from maxtext.models.model import Model, Output
from maxtext.models.weights import Tree
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import StepContext

REFERENCE = "reference"  # Its name among a job's frozen models.


def answer_mask(batch: Batch) -> jax.Array:
    """Returns bool [B, A, C]: which places hold a token of an answer. See `data/answers.py`."""
    places = jnp.arange(batch.extras[answers.SLOTS].shape[2])
    return places < batch.extras[answers.LENGTHS][..., None]


def answer_logprobs(output: Output, batch: Batch, temperature: float = 1.0) -> jax.Array:
    """Returns the log-probability of each token of each answer, [B, A, C], with 0 past its end."""
    if temperature != 1:  # The logits are never whole, so what they are made of is divided.
        hidden = (output.hidden.astype(jnp.float32) / temperature).astype(output.hidden.dtype)
        output = dataclasses.replace(output, hidden=hidden, cap=output.cap / temperature)
    logprobs = token_logprobs(output, batch.targets, batch.weights != 0)
    at_slots = jax.vmap(lambda row, slots: row[slots])(logprobs, batch.extras[answers.SLOTS])
    return jnp.where(answer_mask(batch), at_slots, 0)


def scorer(model: Model, temperature: float = 1.0) -> Callable[[Tree, Batch], jax.Array]:
    """Returns `answer_logprobs` as a program of its own, whose result every process can read."""

    def score(params: Tree, batch: Batch) -> jax.Array:
        return answer_logprobs(model.output(params, batch), batch, temperature)

    return jax.jit(score, out_shardings=jax.P())


def reference_logprobs(
    reference: Model, params: Tree, batch: Batch, context: StepContext, temperature: float = 1.0
) -> jax.Array:
    """Returns `answer_logprobs` under the reference model. They have no gradient.

    The reference has its own copy of only the weights that are trained, and shares the others.
    """
    whole = trees.merge(params, context.frozen[REFERENCE])
    own = jax.lax.stop_gradient(trees.select(whole, trees.flatten(reference.weights)))
    return answer_logprobs(reference.output(own, batch), batch, temperature)
