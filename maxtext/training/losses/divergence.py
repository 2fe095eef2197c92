"""KL(teacher || student) and the student's cross entropy, from whole logits or from a top k."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.data.batch import Batch
from maxtext.data.top_k import TAIL_TEMPERATURES, TEACHER, TopK
from maxtext.models.model import Output
from maxtext.training.losses import tiled_logits
from maxtext.training.losses.tiled_logits import Values, Weighting
from maxtext.training.losses.vocabulary import ShardedVocabulary


class Blend(NamedTuple):
    """loss = alpha * temperature^2 * KL + (1 - alpha) * cross entropy + z * logsumexp^2"""

    alpha: Any
    temperature: Any  # None for 1, which spares a second softmax of each model.
    z: Any


class _Comparison(NamedTuple):
    """Two models' logits at one temperature, by which all of them are divided first."""

    kl: jax.Array
    gradient: jax.Array  # Of the KL, by the student's divided logits.
    logsumexp: jax.Array  # The student's.
    teacher_logsumexp: jax.Array


def summed_loss(student: Output, teacher: Output | None, batch: Batch, blend: Blend) -> Values:
    """Returns the blended "loss" and its parts, each summed under the batch's weights.

    Without a teacher's output, the batch holds its top k logits.
    """
    outputs = [student] if teacher is None else [student, teacher]
    return tiled_logits.summed(
        _tile, outputs, (batch.targets, batch.extras.get(TEACHER)), blend, batch.weights
    )


def top_k(teacher: Output, targets: jax.Array, count: int) -> TopK:
    """Returns what offline distillation keeps of a teacher's logits, for targets [B, T]."""

    def tile(
        vocabulary: ShardedVocabulary, logits: list[jax.Array], targets: jax.Array, *_: Any
    ) -> tuple[Values, None]:
        (own,) = logits
        values, ids = vocabulary.top(own, count)
        found = {"ids": ids, "logits": values, "logsumexp": vocabulary.logsumexp(own)}
        found["target_logit"] = vocabulary.take(own, targets[:, None])
        if count < vocabulary.total:
            rest = vocabulary.put(own, ids, -jnp.inf)
            found["tail"] = jnp.hstack([vocabulary.logsumexp(rest / t) for t in TAIL_TEMPERATURES])
        return found, None

    return TopK(**tiled_logits.per_token(tile, [teacher], targets))


def _tile(
    vocabulary: ShardedVocabulary,
    logits: list[jax.Array],
    tokens: Any,
    blend: Blend,
    weighting: Weighting,
) -> tuple[Values, jax.Array]:
    student, targets, top = logits[0], tokens[0][:, None], tokens[1]
    compare: Callable[[Any], _Comparison] = (
        functools.partial(_with_all, vocabulary, *logits)
        if top is None
        else functools.partial(_with_top, vocabulary, student, top)
    )
    temperature = 1.0 if blend.temperature is None else blend.temperature
    plain = compare(1.0)
    soft = plain if blend.temperature is None else compare(1 / temperature)
    values = {
        "hard_loss": plain.logsumexp - vocabulary.take(student, targets),
        "soft_loss": temperature**2 * soft.kl,
        "kl_div_T1": plain.kl,
        "kl_div_at_T": soft.kl,
        "z_loss": blend.z * plain.logsumexp**2,
    }
    if top is None:
        values["teacher_loss"] = plain.teacher_logsumexp - vocabulary.take(logits[1], targets)
    elif top.logsumexp is not None:
        values["teacher_loss"] = top.logsumexp - top.target_logit
    hard = 1 - blend.alpha
    loss = blend.alpha * values["soft_loss"] + hard * values["hard_loss"] + values["z_loss"]
    d_logits = (
        blend.alpha * temperature * soft.gradient
        + jnp.exp(student - plain.logsumexp) * (hard + 2 * blend.z * plain.logsumexp)
        - hard * (vocabulary.ids() == targets)
    )
    return values | {"loss": loss}, weighting(d_logits)


def _with_all(
    vocabulary: ShardedVocabulary, student: jax.Array, teacher: jax.Array, inverse_temperature: Any
) -> _Comparison:
    """Compares whole logits.

    No term but the two exponentials is used twice, as XLA would keep each such one as a tile.
    """
    own_max, their_max = vocabulary.max(student), vocabulary.max(teacher)
    q = jnp.exp(inverse_temperature * (student - own_max))
    p = jnp.exp(inverse_temperature * (teacher - their_max))
    q_sum, p_sum = vocabulary.sum(q), vocabulary.sum(p)
    gap = vocabulary.sum(p * (teacher - student - (their_max - own_max)))
    return _Comparison(
        inverse_temperature * gap / p_sum + jnp.log(q_sum / p_sum),
        q * (1 / q_sum) - p * (1 / p_sum),
        inverse_temperature * own_max + jnp.log(q_sum),
        inverse_temperature * their_max + jnp.log(p_sum),
    )


def _with_top(
    vocabulary: ShardedVocabulary, student: jax.Array, top: TopK, inverse_temperature: Any
) -> _Comparison:
    """Compares the top k, with all other tokens counted as one more.

    With no tail, both sides are normalised over the k.
    """
    count = top.ids.shape[1]
    own = inverse_temperature * vocabulary.take(student, top.ids)
    theirs = inverse_temperature * top.logits
    if top.tail is not None:
        rest = inverse_temperature * vocabulary.put(student, top.ids, -jnp.inf)
        own_tail, others = vocabulary.logsumexp(rest), vocabulary.total - count
        own = jnp.hstack([own, own_tail])
        theirs = jnp.hstack([theirs, _tail_at(top.tail, others, inverse_temperature)])
    own_sum, their_sum = (jax.nn.logsumexp(x, 1, keepdims=True) for x in (own, theirs))
    log_q, log_p = own - own_sum, theirs - their_sum
    p = jnp.exp(log_p)
    kl = jnp.where(p == 0, 0, p * (log_p - log_q)).sum(1, keepdims=True)
    excess = jnp.exp(log_q) - p
    if top.tail is None:
        elsewhere = jnp.zeros_like(student)
        own_sum = vocabulary.logsumexp(inverse_temperature * student)
    else:
        elsewhere = excess[:, count:] * jnp.exp(rest - own_tail)
    gradient = vocabulary.put(elsewhere, top.ids, excess[:, :count])
    return _Comparison(kl, gradient, own_sum, their_sum)


def _tail_at(tail: jax.Array, others: int, inverse_temperature: Any) -> jax.Array:
    """Returns the log-sum-exp of the `others` tokens outside the top k, [N, 1], at any temperature.

    It is linear in 1 / temperature between the stored values. At 0, each token counts 1.
    """
    known = jnp.array([0, *(1 / t for t in TAIL_TEMPERATURES)])
    tail = jnp.hstack([jnp.full_like(tail[:, :1], np.log(others)), tail])
    at = jnp.clip(jnp.searchsorted(known, inverse_temperature), 1, len(known) - 1)
    share = (inverse_temperature - known[at - 1]) / (known[at] - known[at - 1])
    return ((1 - share) * tail[:, at - 1] + share * tail[:, at])[:, None]
