"""The log-probabilities of a batch's answers, which preference tuning and RL both need."""

from collections.abc import Callable

import jax

from maxtext.data.batch import Batch
from maxtext.models.model import Model, Output
from maxtext.models.weights import Tree
from maxtext.training.losses.logprobs import token_logprobs


def answer_logprobs(output: Output, batch: Batch, temperature: float = 1.0) -> jax.Array:
    """Returns the log-probability of each token of each answer, [B, A, C], with 0 past its end."""
    logprobs = token_logprobs(output, batch.targets, batch.weights != 0, temperature)
    return batch.by_sequence(logprobs)


def scorer(model: Model, temperature: float = 1.0) -> Callable[[Tree, Batch], jax.Array]:
    """Returns `answer_logprobs` as a program of its own, whose result every process can read."""

    def score(params: Tree, batch: Batch) -> jax.Array:
        return answer_logprobs(model.output(params, batch), batch, temperature)

    return jax.jit(score, out_shardings=jax.P())
