"""The one batch type. A row holds trees of tokens in depth-first order; a document is a chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

TAIL_TEMPERATURES = 8, 4, 3, 2, 1.5, 1, 0.5, 0.25  # Part of the stored format of teacher logits.


class TopK(NamedTuple):
    """What is kept of a teacher's logits for each slot. Every field is [rows, length, some]."""

    ids: Any
    logits: Any
    # MaxText's files lack the rest.
    logsumexp: Any = None
    target_logit: Any = None
    tail: Any = None  # The logsumexp of all other tokens, if any, at each of TAIL_TEMPERATURES.


class Batch(NamedTuple):
    """Every array is [rows, length], on the host or on devices."""

    tokens: Any
    positions: Any  # Depth in the token's tree.
    mask: Any  # Query i sees key j exactly when j <= i < mask[j].
    targets: Any  # What slot i predicts,
    weights: Any  # and how much that counts: 0 on padding.
    sources: Any = None  # Slot i is predicted from hidden[sources[i]]; None means from hidden[i].
    teacher: TopK | None = None


def padding(rows: int, length: int) -> Batch:
    """Rows with nothing in them yet. A padding token sees only itself."""
    tokens, positions, targets = np.zeros((3, rows, length), np.int32)
    mask = np.tile(np.arange(1, length + 1, dtype=np.int32), (rows, 1))
    return Batch(tokens, positions, mask, targets, np.zeros((rows, length), np.float32))


def pack_chains(rows: Sequence[Sequence[np.ndarray]], length: int) -> Batch:
    """A chain of n + 1 tokens fills n slots, so no target lies in another chain."""
    batch, count = padding(len(rows), length), np.arange(length, dtype=np.int32)
    for row, chains in enumerate(rows):
        tokens, positions, mask, targets, weights = (field[row] for field in batch[:5])
        end = 0
        for chain in chains:
            start, end = end, end + len(chain) - 1
            tokens[start:end], targets[start:end] = chain[:-1], chain[1:]
            positions[start:end], mask[start:end] = count[: end - start], end
        weights[:end] = 1
    return batch
