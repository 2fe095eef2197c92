"""Samples each row's next token from its logits, on the device, without sorting the vocabulary.

It uses the Gumbel-max trick: the token is the argmax of the log-probabilities plus Gumbel noise.
Unlike a search of the cumulative distribution, that almost never gives another token when rounding
moves the logits slightly, as another batch or mesh may. "Odds" here are probabilities that are not
normalised.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.models import hash_rng

# The vocabulary is searched in two levels: first a block of so many tokens, then a token in it.
_BLOCK = 128
# Folded into a thread's key. A token's position is folded in at the same place, and is never this.
_BRANCHES = 2**32 - 1


def answer_key(seed: int, step: int, request: int, answer: int, branch: int = 0) -> int:
    """Returns the random key of one answer. It does not depend on the answer's row in a batch."""
    key = hash_rng.fold_in(np.zeros(1, np.uint32), seed, step, request, answer)
    return int((hash_rng.fold_in(key, _BRANCHES, branch) if branch else key)[0])


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws tokens, after the temperature, then top-k, then top-p are applied.

    Attributes:
      temperature: 0 takes the likeliest token. Of equally likely ones, the lowest id comes first.
      top_k: 0 keeps all tokens.
      top_p: keeps the fewest likeliest tokens that have this share of the odds.
      vocab_size: ids from here on are never drawn, as they only pad the model's table.
      tempers_logprobs: the log-probabilities are those after the temperature, as RL trains them.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    vocab_size: int | None = None
    tempers_logprobs: bool = False

    def __call__(self, logits: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a token for each row of logits [R, V], and its log-probability.

        That is the model's own, before the cuts and by default the temperature. It is NaN if any
        of the row's logits is not finite. `keys` are uint32 [R].
        """
        tokens = self._draw(logits[:, : self.vocab_size], keys)
        logits = logits / self.temperature if self.tempers_logprobs else logits
        logprobs = _take(logits, tokens) - jax.nn.logsumexp(logits, axis=1)
        is_finite = jnp.isfinite(logprobs) & jnp.isfinite(logits.min(axis=1))
        return tokens, jnp.where(is_finite, logprobs, jnp.nan)

    def _draw(self, logits: jax.Array, keys: jax.Array) -> jax.Array:
        rows, size = logits.shape
        padded = jnp.pad(logits, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf)
        blocks = padded.reshape(rows, -1, _BLOCK)
        if self.temperature < np.finfo(np.float32).tiny:
            block = blocks.max(axis=2).argmax(axis=1)
            return block * _BLOCK + _take(blocks, block).argmax(axis=1)
        if 0 < self.top_k < size:
            return self._draw_from_top_k(logits, keys)
        odds = jnp.exp((blocks - logits.max(axis=1)[:, None, None]) / self.temperature)
        if self.top_p < 1:
            return _draw_from_nucleus(odds, self.top_p, keys)
        return _draw_by_odds(odds, odds.sum(axis=2), keys)

    def _draw_from_top_k(self, logits: jax.Array, keys: jax.Array) -> jax.Array:
        # XLA's CPU compiler sorts the whole row, 100 times as slowly, if a slice merges with this.
        # On several devices it aborts if one barrier takes both results.
        values, tokens = map(jax.lax.optimization_barrier, jax.lax.top_k(logits, self.top_k))
        log_odds = (values - values[:, :1]) / self.temperature
        if self.top_p < 1:
            shares = jax.nn.softmax(log_odds)
            log_odds = jnp.where(shares.cumsum(axis=1) - shares < self.top_p, log_odds, -jnp.inf)
        return _take(tokens, (log_odds + _gumbel(keys, tokens)).argmax(axis=1))


def _draw_by_odds(odds: jax.Array, block_odds: jax.Array, keys: jax.Array) -> jax.Array:
    """Draws a block by its odds [R, blocks], and then a token by its odds [R, blocks, _BLOCK]."""

    def draw(among: jax.Array, level: int) -> jax.Array:
        noise = _gumbel(hash_rng.fold_in(keys, level), jnp.arange(among.shape[1]))
        return (jnp.log(among) + noise).argmax(axis=1)

    block = draw(block_odds, 0)
    return block * _BLOCK + draw(_take(odds, block), 1)


def _draw_from_nucleus(odds: jax.Array, top_p: float, keys: jax.Array) -> jax.Array:
    """Draws by rejection, which mostly takes one or two passes over the odds [R, blocks, _BLOCK].

    A token is in the nucleus if those that rank above it have less than top_p of the odds. If the
    one that was drawn is not, then nor is any below it, so the next draw is among those above it.
    """
    ids = jnp.arange(odds[0].size).reshape(odds.shape[1:])
    block_odds = odds.sum(axis=2)
    limit = top_p * block_odds.sum(axis=1)

    def attempt(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        odds, block_odds, keys, tokens, is_open = state
        tokens = jnp.where(is_open, _draw_by_odds(odds, block_odds, keys), tokens)
        own = _take(odds.reshape(len(odds), -1), tokens)[:, None, None]
        odds = jnp.where((odds > own) | ((odds == own) & (ids < tokens[:, None, None])), odds, 0)
        block_odds = odds.sum(axis=2)
        above = block_odds.sum(axis=1)
        is_open &= (above >= limit) & (above > 0)
        return odds, block_odds, hash_rng.fold_in(keys, 2), tokens, is_open

    tokens, is_open = jnp.zeros(len(odds), jnp.int32), jnp.ones(len(odds), bool)
    first: tuple[jax.Array, ...] = odds, block_odds, keys, tokens, is_open
    return jax.lax.while_loop(lambda state: state[-1].any(), attempt, first)[3]


def _gumbel(keys: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns noise [R, N] for keys [R] and ids [N] or [R, N]."""
    bits = hash_rng.bits(keys[:, None], ids.astype(jnp.uint32))
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23  # Never 0 or 1.
    return -jnp.log(-jnp.log(uniform))


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Returns x[r, index[r]] for each row r."""
    return jax.vmap(lambda row, at: row[at])(x, index)
