"""`Batch`, the input of every model and objective.

A row holds trees of tokens in depth-first order. A plain document is a tree without branches, which
the code calls a chain. A slot is one position in a row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.errors import UserError

# Names in `Batch.extras`. A row has up to S sequences, each with up to C tokens in the loss.
SLOTS = "slots"  # int32 [rows, S, C]: where each of those tokens lies in its row.
LENGTHS = "lengths"  # int32 [rows, S]: how many a sequence has.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Rows of tokens, each of which holds a forest in depth-first order.

    It is a JAX pytree. Unless it is said otherwise, an array has the shape [rows, length].

    Attributes:
      tokens: The token ids that the model reads.
      positions: Each token's depth in its tree, which is its position in its own sequence.
      mask: One integer for each token. Token i attends to token j exactly when j <= i < mask[j].
        `maxtext_kernels.attention` takes it as it is.
      targets: The token that is predicted at each place.
      weights: How much each target counts in the loss. It is 0 on padding, and may be negative.
      sources: Target i is predicted from the hidden state of token sources[i], so a token at a fork
        can predict several targets. None means that it is predicted from token i.
      extras: More arrays by name, such as a reward for each row. Each needs only the leading axis
        of rows, and is sharded and split into microbatches with the rest.
      is_causal: Whether every row is one sequence and then padding. It is static, and lets a kernel
        that takes no mask be used.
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
        """The sum of each row's absolute weights, [rows]. A mean over tokens divides by these.

        With signed weights, divide by `sequence_lengths`, as opposite weights of a shared token
        have cancelled here.
        """
        return abs(self.weights).sum(1)

    @property
    def sequence_lengths(self) -> Any:
        """How many tokens of each sequence `by_sequence` returns, [rows, sequences]."""
        if LENGTHS not in self.extras:
            raise UserError(
                "this batch does not say where its sequences lie. Only the batches of `dpo`, of "
                "`rl` and of `build_forest` do; keep their extras when you add your own"
            )
        return self.extras[LENGTHS]

    def by_sequence(self, values: jax.Array) -> jax.Array:
        """Returns per-token values, [rows, length], as [rows, sequences, tokens].

        Each sequence gets the values of its tokens that have a weight, in order, and then zeros. So
        `batch.by_sequence(logprobs).sum(2)` is the log-probability of each answer. Only the batches
        of `build_forest`, of `dpo` and of `rl` know their sequences.
        """
        lengths, slots = self.sequence_lengths, self.extras[SLOTS]
        gathered = jax.vmap(lambda row, places: row[places])(values, slots)
        return jnp.where(jnp.arange(slots.shape[2]) < lengths[..., None], gathered, 0)

    def at_sources(self, values: jax.Array) -> jax.Array:
        """Returns, for each target, the value at the token that predicts it.

        Apply it to the hidden states of a model of your own, [rows, length, width], before
        `token_logprobs`. It takes the place of the usual shift by one token.
        """
        if self.sources is None:
            return values
        return jax.vmap(lambda row, places: row[places])(values, self.sources)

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
    """Returns a batch in which each row holds its sequences of tokens, one after another.

    A sequence of n + 1 tokens fills n slots: its last token is only a target. So no token predicts
    the start of the next sequence. Set `is_causal` only if no row ever has two sequences.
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
