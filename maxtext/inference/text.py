"""Turns answers into text as their tokens arrive, and finds their stop tokens and stop strings."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from maxtext.data.conversations.chat import Chat
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.inference.programs import MAX_STEPS
from maxtext.inference.requests import Answer
from maxtext.inference.threads import AnyEngine

_CONTEXT_TOKENS = 4  # A token's text can depend on so many before it.
_STEPS_BETWEEN_SEARCHES = 8  # For stop strings. What was drawn after one is dropped.
STREAMING_SECONDS = 0.05  # Between two writes: no reader would notice.


def stop_tokens(origin: Mapping[str, Any], tokenizer: Tokenizer | None) -> list[int]:
    """Returns the tokens that end an answer.

    They are those of the Hugging Face model that the weights came from (see `Record.origin`), the
    tokenizer's end token, and the token with which the chat template ends a turn.
    """
    found = np.ravel(origin.get("generation_config", {}).get("eos_token_id")).tolist()
    if tokenizer:
        found += [tokenizer.vocabulary.eos, Chat(tokenizer, completion_only=True).end_of_turn]
    return list(dict.fromkeys(token for token in found if isinstance(token, int)))


class AnswerText:
    """Turns one answer's tokens into text, up to the first stop string.

    It holds back an incomplete character, and whatever may turn out to start a stop string.

    Attributes:
      tokens: how many it has read.
      has_stopped: the last of them completed a stop string.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str]
    ) -> None:
        self.tokens, self.has_stopped = 0, False
        self._tokenizer, self._stop_strings, self._held = tokenizer, stop_strings, ""
        self._ids, self._read = list[int](), 0  # The last tokens, and their characters read.
        self._start_after(prompt)

    def add(self, token: int) -> str:
        """Reads a token, and returns the text that is now certain."""
        self.tokens += 1
        self._ids.append(token)
        text = self._tokenizer.show(self._ids)
        complete = text.rstrip("\ufffd")
        self._held += complete[self._read :]
        self._read = max(self._read, len(complete))
        if text == complete:
            self._start_after(self._ids)
        if found := [at for at in map(self._held.find, self._stop_strings) if at >= 0]:
            self.has_stopped = True
            return self._held[: min(found)]
        certain = len(self._held) - max(map(self._overlap, self._stop_strings), default=0)
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def rest(self) -> str:
        """Returns what was held back, once no more tokens will come."""
        return (
            "" if self.has_stopped else self._held + self._tokenizer.show(self._ids)[self._read :]
        )

    def _start_after(self, ids: Sequence[int]) -> None:
        """Keeps the last few tokens. One stray byte can spoil all after it, so it skips any."""
        show, last = self._tokenizer.show, list(ids[-_CONTEXT_TOKENS:])
        ends = (last[start:] for start in range(len(last)))
        self._ids = next((end for end in ends if not show(end).startswith("\ufffd")), last)
        self._read = len(show(self._ids))

    def _overlap(self, stop: str) -> int:
        """Returns the length of the longest start of a stop string that ends the held text."""
        lengths = range(min(len(stop), len(self._held)), 0, -1)
        return next((length for length in lengths if self._held.endswith(stop[:length])), 0)


def run(
    engine: AnyEngine, tokenizer: Tokenizer | None, stop_strings: Sequence[str], streams: bool
) -> Iterator[tuple[Answer, str]]:
    """Runs an engine until it is idle. Yields an answer each time that it grows, with its new text.

    A stop token or string is not in the text. With no tokenizer, there is no text.
    """
    for grown in rounds(engine, tokenizer, stop_strings, STREAMING_SECONDS if streams else None):
        yield from grown


def rounds(
    engine: AnyEngine,
    tokenizer: Tokenizer | None,
    stop_strings: Sequence[str],
    seconds: float | None,
) -> Iterator[list[tuple[Answer, str]]]:
    """Like `run`, but yields one list for each call of the engine.

    With `seconds`, each call is sized to take about that long, for streaming.
    """
    most = _STEPS_BETWEEN_SEARCHES if stop_strings else MAX_STEPS
    texts: dict[Answer, AnswerText] = {}

    def read(answer: Answer) -> str:
        if tokenizer is None:
            return ""
        if answer not in texts:
            texts[answer] = AnswerText(tokenizer, answer.request.prompt, stop_strings)
        new = _read_new_tokens(texts[answer], answer)
        if texts[answer].has_stopped:
            engine.cut(answer, texts[answer].tokens, "stop_string")
        return new + (texts.pop(answer).rest() if answer.finish_reason else "")

    for grown in _batches(engine, most) if seconds is None else _stream(engine, most, seconds):
        yield [(answer, read(answer)) for answer in grown]


def _batches(engine: AnyEngine, steps: int) -> Iterator[list[Answer]]:
    while engine.is_busy:
        yield engine.advance(steps)


def _stream(engine: AnyEngine, most: int, seconds: float) -> Iterator[list[Answer]]:
    """Advances by as many steps as take `seconds`, as each return to Python takes time."""
    steps = 1
    while engine.is_busy:
        started, before = time.perf_counter(), engine.counts.steps
        grown = engine.advance(steps)
        if jax.process_count() == 1:  # Several must decide alike, and their clocks differ.
            speed = (engine.counts.steps - before) / (time.perf_counter() - started)
            steps = max(1, min(most, int(speed * seconds)))
        yield grown


def _read_new_tokens(text: AnswerText, answer: Answer) -> str:
    end, new = len(answer.tokens) - (answer.finish_reason == "stop_token"), ""
    while text.tokens < end and not text.has_stopped:
        if text.tokens in answer.unwritten:
            text.tokens += 1
        else:
            new += text.add(answer.tokens[text.tokens])
    return new
