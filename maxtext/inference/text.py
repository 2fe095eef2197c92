"""Continues one prompt, and prints the text as it comes."""

import dataclasses
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from maxtext.data.conversations.chat import Chat
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import Overflow
from maxtext.inference.decode import Decoding
from maxtext.inference.sampling import Sampler
from maxtext.io import streams
from maxtext.models.model import Model
from maxtext.models.weights import Tree

_CONTROL_CHARACTERS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
_CONTEXT_TOKENS = 4  # A token's text can depend on so many before it.
log = logging.getLogger(__name__)


def stop_tokens(origin: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that end an answer.

    They are those of the Hugging Face model that the weights came from (see `Record.origin`), the
    tokenizer's end token, and the token with which the chat template ends a turn.
    """
    listed = origin.get("generation_config", {}).get("eos_token_id")
    end_of_turn = Chat(tokenizer, completion_only=True).end_of_turn
    found = [*np.ravel(listed).tolist(), tokenizer.vocabulary.eos, end_of_turn]
    return list(dict.fromkeys(token for token in found if isinstance(token, int)))


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt, and how to continue it."""

    tokenizer: Tokenizer
    prompt: list[int]
    max_new_tokens: int
    sampler: Sampler

    def print_answer(self, model: Model, params: Tree, stops: Sequence[int]) -> None:
        """Generates until one of `stops` or the limit comes. Only process 0 prints."""
        started, answer = time.perf_counter(), list[int]()
        for piece in self._pieces(self._tokens(model, params, stops, answer)):
            if sys.stdout.isatty():  # A model's text must not steer the terminal.
                piece = re.sub(_CONTROL_CHARACTERS, "\ufffd", piece)
            if jax.process_index() == 0:
                print(piece, end="", flush=True)
            if streams.output_is_closed() and jax.process_count() == 1:  # Others would wait for us.
                return
        cause = "the model ended its text"
        if len(answer) == self.max_new_tokens:
            cause = "max_new_tokens, or the model's last position, was reached"
        seconds = time.perf_counter() - started
        log.info(f"{len(answer)} tokens in {seconds:.1f} s, with compiling; {cause}")

    def _tokens(
        self, model: Model, params: Tree, stops: Sequence[int], answer: list[int]
    ) -> Iterator[int]:
        """Yields each new token, and appends it to `answer`."""
        decoding = Decoding(model, params, len(self.prompt) + self.max_new_tokens)
        while len(answer) < self.max_new_tokens:
            # Rows beyond the tokenizer's are padding, and have no text.
            logits = decoding.feed(answer[-1:] or self.prompt)[: self.tokenizer.size]
            if not np.isfinite(logits).all():
                raise Overflow("the logits")
            token = self.sampler(logits)
            if token in stops:
                return
            answer.append(token)
            yield token

    def _pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields the text that each token adds, by decoding it after those just before it."""
        ids = self.prompt[-_CONTEXT_TOKENS:]
        shown = len(self.tokenizer.show(ids))
        for token in tokens:
            ids.append(token)
            text = self.tokenizer.show(ids)
            if not text.endswith("\ufffd"):  # Else a character may be incomplete.
                yield text[shown:]
                ids = ids[-_CONTEXT_TOKENS:]
                shown = len(self.tokenizer.show(ids))
        yield self.tokenizer.show(ids)[shown:] + "\n"
