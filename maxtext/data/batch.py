"""The one batch type. A row holds trees of tokens in depth-first order; a document is a chain."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Rows of tokens. Every array starts with [rows, length], on the host or on devices.

    Attributes:
      tokens: token ids.
      positions: each token's depth in its tree.
      mask: query i sees key j exactly when j <= i < mask[j].
      targets: the token that slot i predicts.
      weights: how much slot i counts in the loss. It is 0 on padding, and may be negative.
      sources: slot i is predicted from hidden[sources[i]], so a fork can predict several tokens.
        None means from hidden[i].
      extras: a job's own arrays, by name, such as a teacher's stored logits. Each needs only the
        leading axis of rows, and is sharded and split into microbatches with the rest.
      is_causal: every row is one chain and then padding, so plain causal attention is right for
        all real tokens. It is static, and lets a kernel that takes no mask be used.
    """

    tokens: Any
    positions: Any
    mask: Any
    targets: Any
    weights: Any
    sources: Any = None
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_causal: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def row_weights(self) -> Any:
        """[rows]: the sum of each row's weights without their signs, which a mean divides by."""
        return abs(self.weights).sum(1)

    def replace(self, **fields: Any) -> "Batch":
        """Returns a copy with these fields changed."""
        return dataclasses.replace(self, **fields)


def padding(rows: int, length: int) -> Batch:
    """Returns rows that hold only padding. A padding token sees only itself."""
    tokens, positions, targets = np.zeros((3, rows, length), np.int32)
    mask = np.tile(np.arange(1, length + 1, dtype=np.int32), (rows, 1))
    return Batch(tokens, positions, mask, targets, np.zeros((rows, length), np.float32))


def pack_chains(
    rows: Sequence[Sequence[np.ndarray]], length: int, is_causal: bool = False
) -> Batch:
    """Returns a batch with each row's chains of tokens laid end to end.

    A chain of n + 1 tokens fills n slots, so no target lies in another chain. `is_causal` is for
    a data set that never puts two chains in a row.
    """
    batch, count = padding(len(rows), length), np.arange(length, dtype=np.int32)
    for row, chains in enumerate(rows):
        if is_causal and len(chains) > 1:
            raise ValueError(f"a causal row holds one chain, and row {row} has {len(chains)}")
        end = 0
        for chain in chains:
            start, end = end, end + len(chain) - 1
            slots = row, slice(start, end)
            batch.tokens[slots], batch.targets[slots] = chain[:-1], chain[1:]
            batch.positions[slots], batch.mask[slots] = count[: end - start], end
        batch.weights[row, :end] = 1
    return batch.replace(is_causal=is_causal)
