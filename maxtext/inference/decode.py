"""Runs a model on one sequence, a few tokens at a time."""

import functools

import jax
import numpy as np

from maxtext.inference.decoder import PAGE, Cache, Chunk, Decoder, Weights
from maxtext.models.model import Model
from maxtext.models.weights import Tree

PROMPT_CHUNK = 128


class Decoding:
    """The state of decoding one sequence of up to `length` tokens."""

    def __init__(self, model: Model, params: Tree, length: int) -> None:
        self._decoder, self._tokens_fed = Decoder(model), 0
        self._weights = self._decoder.prepare(params)
        self._table = np.arange(1, length // PAGE + 2, dtype=np.int32)
        self._cache = self._decoder.empty_cache(len(self._table) + 1, 1)

    def feed(self, tokens: list[int]) -> np.ndarray:
        """Adds tokens to the sequence, and returns the logits [V] of the one that follows them."""
        size = 1 if len(tokens) == 1 else PROMPT_CHUNK
        for start in range(0, len(tokens), size):
            piece = tokens[start : start + size]
            positions = self._tokens_fed + np.arange(len(piece))
            real = piece, positions, [0] * len(piece), self._table[positions // PAGE]
            padded = np.repeat(np.array([[0], [0], [-1], [0]], np.int32), size, axis=1)
            padded[:, : len(piece)] = real
            chunk = Chunk._make([*padded, self._table])
            logits, self._cache = _feed(
                self._decoder, self._weights, self._cache, chunk, len(piece) - 1
            )
            self._tokens_fed += len(piece)
        return np.asarray(logits)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2, out_shardings=(jax.P(), None))
def _feed(
    decoder: Decoder, weights: Weights, cache: Cache, chunk: Chunk, last: jax.Array
) -> tuple[jax.Array, Cache]:
    hidden, cache = decoder.prefill(weights, cache, chunk)
    return decoder.logits(weights, hidden[last, None])[0], cache
