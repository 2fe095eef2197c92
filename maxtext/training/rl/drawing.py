"""Draws completions with the weights that are being trained, on their mesh and with no copy."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from maxtext.data.datasets.prompts import Prompt
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.inference import text
from maxtext.inference.capacity import Capacity
from maxtext.inference.decoder import Decoder
from maxtext.inference.engine import Counts, Drawing, Engine
from maxtext.inference.requests import Answer, Request
from maxtext.inference.threads import Syntax, with_threads
from maxtext.models.weights import Tree
from maxtext.runtime import cluster
from maxtext.training.rl.rewards import Completion


class Drawn(NamedTuple):
    """The completions of each prompt in turn, and what the engine did for them."""

    completions: list[Completion]
    counts: Counts


@dataclasses.dataclass(frozen=True)
class Drawer:
    """How a split's prompts are completed. Each prompt is prefilled once, for all its answers.

    Attributes:
      answers: to each prompt.
      limit: the most tokens of one.
      threads: if answers may fork.
    """

    decoder: Decoder
    capacity: Capacity
    drawing: Drawing
    answers: int
    limit: int
    tokenizer: Tokenizer | None
    stop_strings: Sequence[str] = ()
    threads: Syntax | None = None

    def draw(self, params: Tree, prompts: Sequence[Prompt], step: int, first: int = 0) -> Drawn:
        """Returns the completions. All processes call it, and get the same.

        The draws follow from the seed, `step`, and each prompt's number, counted from `first`. The
        cache is gone when it returns, so the training step has that memory.
        """
        weights = self.decoder.prepare(params)
        engine = with_threads(
            lambda drawing: Engine(self.decoder, weights, self.capacity, drawing),
            dataclasses.replace(self.drawing, step=step),
            self.threads,
        )
        groups = [
            engine.add(Request(prompt.tokens.tolist(), self.limit, self.answers), number)
            for number, prompt in enumerate(prompts, first)
        ]
        texts = collections.defaultdict[Answer, str](str)
        for grown in text.rounds(engine, self.tokenizer, self.stop_strings, seconds=None):
            cluster.heartbeat("drawing completions")
            for answer, new in grown:
                texts[answer] += new
        completions = []
        for prompt, group in zip(prompts, groups, strict=True):
            shown = self._prompt_text(prompt)
            completions += [Completion(prompt, shown, x, self._text(x, texts[x])) for x in group]
        return Drawn(completions, engine.counts)

    def _prompt_text(self, prompt: Prompt) -> str:
        if isinstance(prompt.given, str) and self.tokenizer:
            own = self.tokenizer.encode_start(prompt.given)
            if own == prompt.tokens.tolist():  # No template was applied, and it shows no BOS.
                return prompt.given
        return self._spelled(prompt.tokens.tolist())

    def _text(self, answer: Answer, decoded: str) -> str:
        if self.tokenizer:
            return decoded
        return self._spelled(answer.tokens[: -1 if answer.finish_reason == "stop_token" else None])

    def _spelled(self, tokens: list[int]) -> str:
        return self.tokenizer.show(tokens) if self.tokenizer else " ".join(map(str, tokens))
