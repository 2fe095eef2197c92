"""Computes the log-likelihoods of many continuations.

They are merged into prefix trees, so a prompt that several of them share is computed once.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext.data import trees
from maxtext.data.batch import Batch
from maxtext.data.loader import to_devices
from maxtext.data.shared_prefixes import Row, Trie
from maxtext.errors import Overflow
from maxtext.models.model import Model, Output
from maxtext.models.weights import Tree
from maxtext.parallel import axes
from maxtext.training.losses import predictions

log = logging.getLogger(__name__)


class Continuation(NamedTuple):
    """Tokens, of which the last `scored` are scored. At least one is scored, and one is not."""

    tokens: np.ndarray
    scored: int


class Likelihood(NamedTuple):
    """A continuation's summed log-probability, and whether greedy decoding would write it."""

    logprob: float
    is_greedy: bool


class _Sizes(NamedTuple):
    usual_row: int
    longest_row: int  # Unless one continuation is longer.
    multiple: int  # Of a row's length.
    scored_at_once: int  # In each row.


_ON_A_CPU, _ON_ACCELERATORS = _Sizes(1024, 8192, 32, 128), _Sizes(8192, 16384, 256, 1024)


def likelihoods(
    model: Model,
    params: Tree,
    mesh: Mesh,
    continuations: Sequence[Continuation],
    show: Callable[[float], None] = lambda done: None,
) -> list[Likelihood]:
    """Returns each continuation's likelihood, and calls `show` with the share that is done.

    All rows have one length, so two programs are compiled: the blocks, and the head. The head runs
    only where a token is scored. A continuation's last token predicts nothing, and is not run.

    Raises:
      Overflow: if a log-probability is not finite.
    """
    sizes = _ON_A_CPU if mesh.devices.flat[0].platform == "cpu" else _ON_ACCELERATORS
    if model.config.options.attention_backend == "reference":  # It holds a row's length squared.
        sizes = sizes._replace(usual_row=1024, longest_row=1024)
    size, shards = axes.size(*axes.ROWS), axes.size("context")
    trie = Trie([own.tokens[:-1] for own in continuations])
    multiple = math.lcm(sizes.multiple, shards)
    length = trie.row_length(sizes.usual_row, sizes.longest_row, multiple, size)
    at_once = min(length, math.lcm(sizes.scored_at_once, shards))
    head, rows, computed = _head(model, params), trie.rows(length), 0
    results: dict[int, Likelihood] = {}
    while group := list(itertools.islice(rows, size)):
        batch = to_devices(functools.partial(_pack, group, length), size, mesh)
        output = _output(model, _hidden(model, params, batch), head)
        targets = [_Targets(row, continuations) for row in group]
        for own, *values in zip(targets, *_predict(output, targets, at_once), strict=False):
            results |= own.likelihoods(*values)
        computed += sum(len(row.forest.tokens) for row in group)
        show(len(results) / len(continuations))
    given = sum(len(own.tokens) for own in continuations)
    log.info(
        f"Scored {len(continuations):,} continuations. Of their {given:,} tokens, {computed:,} "
        f"were computed, in rows of {length:,}"
    )
    return [results[index] for index in range(len(continuations))]


class _Targets:
    """What is scored in one row.

    Attributes:
      pairs: int32 [2, targets]: the slot that predicts each target, and its token. A pair that
        several continuations have is there once.
    """

    def __init__(self, row: Row, continuations: Sequence[Continuation]) -> None:
        self._counts = {index: continuations[index].scored for index in row.slots}
        each = [
            np.stack([row.slots[index][-count:], continuations[index].tokens[-count:]])
            for index, count in self._counts.items()
        ]
        self.pairs, places = np.unique(np.concatenate(each, 1), axis=1, return_inverse=True)
        self._places = np.split(places.ravel(), np.cumsum(list(self._counts.values()))[:-1])

    def likelihoods(self, logprobs: np.ndarray, is_greedy: np.ndarray) -> dict[int, Likelihood]:
        """Returns the likelihoods by the continuations' indices, from the values of `pairs`."""
        if not np.isfinite(logprobs[: self.pairs.shape[1]]).all():
            raise Overflow("the log-probabilities")
        return {
            index: Likelihood(float(logprobs[at].sum(dtype=np.float64)), bool(is_greedy[at].all()))
            for index, at in zip(self._counts, self._places, strict=True)
        }


def _pack(group: Sequence[Row], length: int, wanted: range) -> Batch:
    """Returns the wanted rows of the group as a batch.

    Every real token gets a weight, because a tree of one token would otherwise look like padding.
    """
    forests = [[group[row].forest] if row < len(group) else [] for row in wanted]
    used = [[sum(len(item.tokens) for item in row)] for row in forests]
    weights = (np.arange(length) < used).astype(np.float32)
    return trees.pack_forests(forests, length).replace(weights=weights, sources=None)


def _predict(output: Output, targets: Sequence[_Targets], at_once: int) -> list[np.ndarray]:
    """Returns the log-probabilities and the greedy flags of each row's pairs, both [rows, n]."""
    most = max(own.pairs.shape[1] for own in targets)
    pairs = np.zeros((2, len(output.hidden), most + -most % at_once), np.int32)
    for row, own in enumerate(targets):
        pairs[:, row, : own.pairs.shape[1]] = own.pairs
    parts = [_score(output, *part) for part in np.split(pairs, pairs.shape[2] // at_once, 2)]
    return [np.concatenate(values, 1) for values in zip(*jax.device_get(parts), strict=True)]


def _output(model: Model, hidden: jax.Array, head: jax.Array) -> Output:
    return Output(hidden, head, model.config.head.tied, model.config.decoder.logit_cap)


_head = jax.jit(Model.head, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _hidden(model: Model, params: Tree, batch: Batch) -> jax.Array:
    return model.output(params, batch).hidden


@jax.jit
def _score(output: Output, slots: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    hidden = jax.vmap(lambda row, at: row[at])(output.hidden, slots)
    chosen = dataclasses.replace(output, hidden=axes.constrain(hidden, "batch", "length", None))
    # Every process reads them.
    return jax.lax.with_sharding_constraint(predictions.per_token(chosen, tokens), jax.P())
