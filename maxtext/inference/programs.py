"""The engine's three compiled programs: prefill, fork, and the loop that decodes.

The weights are an argument of each, so new weights compile nothing. Each is given the cache to
update in place, and returns it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtext.inference.decoder import Cache, Chunk, Decoder, Weights
from maxtext.inference.sampling import Sampler
from maxtext.models import hash_rng
from maxtext.parallel.axes import constrain

MAX_STEPS = 64  # Of one call of `decode`.


class Rows(NamedTuple):
    """The answers that are being decoded. All are int32 [R], unless it says otherwise.

    Attributes:
      tokens: each row's last token, which is not yet in the cache.
      positions: of those tokens.
      remaining: how many more tokens each row may draw. 0 for an idle row.
      keys: uint32 [R], for the draws.
      pages: int32 [R, N], the page tables.
    """

    tokens: Any
    positions: Any
    remaining: Any
    keys: Any
    pages: Any


class Drawn(NamedTuple):
    """Row r has drawn the first counts[r] of its tokens [R, MAX_STEPS], with these logprobs."""

    counts: Any
    tokens: Any
    logprobs: Any


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def prefill(decoder: Decoder, weights: Weights, cache: Cache, chunk: Chunk) -> Cache:
    """Adds a chunk to the cache. It makes no logits, as `decode` feeds each prompt's last token."""
    return decoder.prefill(weights, cache, chunk)[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def fork(decoder: Decoder, cache: Cache, forks: jax.Array) -> Cache:
    """Copies rows and pages. `forks` is int32 [4, F]: the arguments of `Decoder.fork`."""
    return decoder.fork(cache, *forks)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="cache")
def decode(
    decoder: Decoder,
    sampler: Sampler,
    stop_tokens: tuple[int, ...],
    weights: Weights,
    cache: Cache,
    rows: Rows,
    steps: jax.Array,
    fewest_rows: jax.Array,
) -> tuple[Drawn, Cache]:
    """Draws tokens for up to `steps` steps, and while `fewest_rows` or more have not ended.

    A row ends with a stop token, with its last token, or when its logits are not finite.
    """

    def goes_on(state: tuple[jax.Array, Rows, Drawn, Cache]) -> jax.Array:
        step, rows, _, _ = state
        return (step < steps) & (jnp.sum(rows.remaining > 0) >= fewest_rows)

    def draw(state: tuple[jax.Array, Rows, Drawn, Cache]) -> tuple[jax.Array, Rows, Drawn, Cache]:
        step, rows, drawn, cache = state
        active = rows.remaining > 0
        hidden, cache = decoder.step(
            weights, cache, rows.tokens, rows.positions, rows.pages, active
        )
        logits = constrain(decoder.logits(weights, hidden), "batch", None)
        tokens, logprobs = sampler(logits, hash_rng.fold_in(rows.keys, rows.positions))
        has_ended = jnp.isin(tokens, jnp.array(stop_tokens, jnp.int32)) | jnp.isnan(logprobs)
        remaining = jnp.where(active & ~has_ended, rows.remaining - 1, 0)
        positions = rows.positions + (remaining > 0)
        rows = rows._replace(tokens=tokens, positions=positions, remaining=remaining)
        drawn = Drawn(
            drawn.counts + active,
            drawn.tokens.at[:, step].set(tokens),
            drawn.logprobs.at[:, step].set(logprobs),
        )
        return step + 1, rows, drawn, cache

    shape = len(rows.tokens), MAX_STEPS
    empty = Drawn(jnp.zeros_like(rows.tokens), jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
    _, _, drawn, cache = jax.lax.while_loop(goes_on, draw, (jnp.int32(0), rows, empty, cache))
    return jax.lax.with_sharding_constraint(drawn, jax.P()), cache  # Every process reads it.
