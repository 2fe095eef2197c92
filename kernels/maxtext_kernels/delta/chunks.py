"""The part of the gated delta rule that needs no state, for all chunks of a row at once.

A token adds key x update to its parent's decayed state. Within a chunk, the updates solve a
triangular system, in which a token depends on its ancestors alone. All that it takes from before
the chunk is one state: that of its *entry*, which is its nearest ancestor in an earlier chunk.

Shapes: N chunks of C tokens, and H value heads.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtext_kernels.delta.operands import Tokens

CHUNK = 64


class Chunks(NamedTuple):
    """A row's tokens. Each array starts with [N, H, C]; or with [H, C], for a single chunk.

    Attributes:
      keys: [..., Dk].
      decays: [..., C], what is left at each token of the update of each other. It is 0 unless the
        other is the token or an ancestor.
      entry_decays: what is left of the entry's state.
      queries: [..., Dk], times `entry_decays`.
      erasers: [..., Dk]. Their product with the entry's state is taken from the updates.
    """

    keys: Any
    decays: Any
    entry_decays: Any
    queries: Any
    erasers: Any

    def state_at(self, token: jax.Array, entry_state: jax.Array, updates: jax.Array) -> jax.Array:
        """Returns the state [H, Dk, Dv] after one token of a single chunk."""
        added = self.keys.mT @ (self.decays[:, token, :, None] * updates)
        return self.entry_decays[:, token, None, None] * entry_state + added

    def read(self, entry_state: jax.Array, is_below: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns what an entry adds to the updates and to the outputs of a single chunk.

        `is_below` is bool [C], true for the tokens whose entry it is.
        """
        updates, outputs = -self.erasers @ entry_state, self.queries @ entry_state
        return jnp.where(is_below[:, None], updates, 0), jnp.where(is_below[:, None], outputs, 0)


class Solved(NamedTuple):
    """A row's chunks, each as if it had no entry.

    Attributes:
      chunks: what the entries are read and made with.
      updates: [N, H, C, Dv].
      scores: [N, H, C, C], how much of each token's update is in the output of each.
    """

    chunks: Chunks
    updates: Any
    scores: Any

    def outputs(self, updates: jax.Array, from_entries: jax.Array, length: int) -> jax.Array:
        """Returns the row's outputs, [length, H, Dv], once the entries have been read."""
        outputs = (from_entries + self.scores @ updates).swapaxes(1, 2)
        return outputs.reshape(-1, *outputs.shape[2:])[:length]


def cut(x: jax.Array, padding: int = 0) -> jax.Array:
    """Returns a row's array [T, ...] as [N, C, ...]."""
    widths = [(0, -len(x) % CHUNK)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=padding).reshape(-1, CHUNK, *x.shape[1:])


def visibility(ends: jax.Array) -> jax.Array:
    """Returns bool [N, C, C] for a row's mask: whether each token is, or is below, each other."""
    index = jnp.arange(cut(ends).size).reshape(-1, CHUNK)
    return (index[:, None] <= index[..., None]) & (index[..., None] < cut(ends)[:, None])


def solve(tokens: Tokens, ends: jax.Array) -> Solved:
    """Returns the chunks of one row. Its arrays start with [T]."""
    tokens = tokens.with_key_heads(tokens.values.shape[-2])
    queries, keys, values, log_decays, rates = (cut(x).swapaxes(1, 2) for x in tokens)
    visible, is_later = visibility(ends)[:, None], jnp.tri(CHUNK, k=-1)
    on_path = jnp.where(visible, log_decays[..., None, :], 0)
    # Each exponent is a sum of its own terms. So none is positive, and a strong decay early in the
    # chunk costs the later ones no digits, as it would in a difference of running sums.
    between = jnp.matmul(on_path, is_later, precision="highest")
    decays, entry_decays = jnp.where(visible, jnp.exp(between), 0), jnp.exp(on_path.sum(-1))
    overlaps = rates[..., None] * decays * (keys @ keys.mT)
    targets = rates[..., None] * jnp.concatenate([entry_decays[..., None] * keys, values], -1)
    solution = jax.lax.linalg.triangular_solve(
        overlaps, targets, left_side=True, lower=True, unit_diagonal=True
    )
    erasers, updates = jnp.split(solution, [keys.shape[-1]], -1)
    chunks = Chunks(keys, decays, entry_decays, entry_decays[..., None] * queries, erasers)
    return Solved(chunks, updates, decays * (queries @ keys.mT))
