"""An engine for one sequence that is continued again and again, as a conversation is."""

import jax
import numpy as np

from maxtext.data import trees
from maxtext.inference import chunks, programs
from maxtext.inference.capacity import Buckets, Capacity, default_buckets
from maxtext.inference.decoder import PAGE, Decoder, Weights
from maxtext.inference.engine import Drawing, Engine, Running
from maxtext.inference.requests import Answer, Request

_CHUNKS_OF_A_CALL = 4  # The most that one `advance` prefills, so that it can be interrupted.


def capacity_for(tokens: int) -> Capacity:
    """Returns the capacity for one sequence of up to `tokens` tokens.

    It has a single batch size and a single chunk length, so each program is compiled only once.
    """
    pages = -(-tokens // PAGE)
    return Capacity(1, 1 + pages, pages, Buckets(rows=(1,), chunks=default_buckets().chunks[:1]))


class ContinuingEngine(Engine):
    """Answers one request after another, and prefills only what each adds to the last.

    `Engine` shares whole pages, as other answers may hold them too. Here one sequence owns all
    pages, so the cache is kept up to the very token at which a new prompt differs. A layer that
    keeps a state cannot go back, so with one, a prompt that does not extend the cache starts anew.
    `advance` returns no answer while a long prompt is still being prefilled.
    """

    def __init__(self, decoder: Decoder, weights: Weights, tokens: int, drawing: Drawing) -> None:
        """`tokens` is the most that a request may cache."""
        super().__init__(decoder, weights, capacity_for(tokens), drawing)
        self._table, self._cached = list(range(1, self._capacity.pages)), list[int]()

    def warm_up(self) -> None:
        """Compiles all programs, so that no answer has to wait for that."""
        self.generate([Request([0, 0], 1)])
        self._cached = []

    def _start_waiting(self) -> None:
        if self._running or not self._waiting:
            return
        waiting, size = self._waiting[0], self._capacity.buckets.chunks[0]
        tokens = waiting.request.prompt[:-1]
        start = trees.shared_length(np.array(self._cached), np.array(tokens))
        if start < len(self._cached) and not self._shares_prefixes:
            start = 0
        end = min(len(tokens), start + _CHUNKS_OF_A_CALL * size)
        self._prefill([chunks.Piece(tokens, start, end, 0, self._table)])
        self._cached = list(tokens[:end])
        if end < len(tokens):
            jax.block_until_ready(self._cache)  # Else all of it would be queued at once.
            return
        answer = waiting.answers.popleft()
        self._running[0] = Running(answer, self._table, self._drawing.key_of(answer))
        if not waiting.answers:
            self._waiting.popleft()

    def _record(self, drawn: programs.Drawn) -> list[Answer]:
        (answer,) = grown = super()._record(drawn)
        self._cached = [*answer.request.prompt, *answer.tokens][:-1]
        return grown

    def _release(self, row: int) -> None:
        del self._running[row]
