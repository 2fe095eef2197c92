"""The requests that an engine takes and the answers that it gives, as token ids without text."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

FinishReason = Literal["stop_token", "stop_string", "stop_in_thread", "length", "interrupted"]


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt of at least one token, for which `answers` continuations are to be generated.

    `final_tokens` is a hint that changes no answer. If it is given, a later request will continue
    each answer that does not end with one of those tokens, so the engine saves that answer's state.
    """

    prompt: Sequence[int]
    max_new_tokens: int
    answers: int = 1
    final_tokens: Sequence[int] | None = None

    @property
    def cached_tokens(self) -> int:
        """The most tokens that one answer has in the cache. Its last is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1

    def is_continued_after(self, token: int) -> bool:
        """Returns whether another request will continue an answer that ends with this token."""
        return self.final_tokens is not None and token not in self.final_tokens


@dataclasses.dataclass(eq=False)
class Answer:
    """One continuation of a request, which grows as the engine runs.

    Attributes:
      request_number: counts the requests that the engine was given, from 0.
      number: counts the answers to this request, from 0.
      tokens: with the stop token, if one ended it.
      logprobs: of each token under the model itself, before the temperature, top-k and top-p; but
        see `Sampler.tempers_logprobs`. A forced token has 0.
      finish_reason: None until it has ended.
      branch: the number of its thread in a block, which gives each thread its own random key.
      blocks: for each block that forked, the range of `tokens` that each thread has, with its tags.
      forced: the indices of the tokens that were not drawn, such as a thread's header.
      unwritten: the indices of the stop tokens that ended threads, which its text leaves out.
    """

    request: Request
    request_number: int
    number: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    branch: int = 0
    blocks: list[list[tuple[int, int]]] = dataclasses.field(default_factory=list)
    forced: set[int] = dataclasses.field(default_factory=set)
    unwritten: set[int] = dataclasses.field(default_factory=set)

    @property
    def critical_path(self) -> int:
        """The number of tokens that had to be generated in sequence.

        Of each block of parallel threads, only the longest thread counts. The tags around every
        thread count too, as in ThreadWeaver.
        """
        inner = [[max(0, stop - start - 2) for start, stop in block] for block in self.blocks]
        return len(self.tokens) - sum(sum(lengths) - max(lengths) for lengths in inner)

    def force(self, tokens: Sequence[int]) -> None:
        """Adds tokens that were not drawn."""
        self.forced.update(range(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)

    def cut(self, length: int, reason: FinishReason) -> None:
        """Ends it after its first `length` tokens."""
        del self.tokens[length:], self.logprobs[length:]
        kept = ([(a, min(b, length)) for a, b in block if a < length] for block in self.blocks)
        self.blocks, self.finish_reason = list(filter(None, kept)), reason
        self.forced = {index for index in self.forced if index < length}
