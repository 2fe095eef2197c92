"""What the engine is asked, and what it answers: token ids, with no text."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

FinishReason = Literal["stop_token", "stop_string", "length", "interrupted"]


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt of at least one token, to be continued `answers` times."""

    prompt: Sequence[int]
    max_new_tokens: int
    answers: int = 1

    @property
    def cached_tokens(self) -> int:
        """The most tokens that one answer has in the cache. Its last is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1


@dataclasses.dataclass(eq=False)
class Answer:
    """One continuation of a request, which grows as the engine runs.

    Attributes:
      request_number: counts the requests that the engine was given, from 0.
      number: counts the answers to this request, from 0.
      tokens: with the stop token, if one ended it.
      logprobs: of each token under the model itself, before the temperature, top-k and top-p.
      finish_reason: None until it has ended.
    """

    request: Request
    request_number: int
    number: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
