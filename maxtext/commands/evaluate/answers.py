"""Generates the answers to lm-eval's `generate_until` requests, on the inference engine."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from lm_eval.models.utils import normalize_gen_kwargs

from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError, shorten
from maxtext.inference import text
from maxtext.inference.decoder import Decoder, Weights
from maxtext.inference.engine import Drawing, Engine
from maxtext.inference.requests import Answer, Request
from maxtext.inference.sampling import Sampler
from maxtext.jobs.builders import cache_room

# Settings of transformers that we lack, each with the value at which it does nothing.
_NEUTRAL = {
    "repetition_penalty": 1,
    "num_beams": 1,
    "length_penalty": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
}
log = logging.getLogger(__name__)


class Style(NamedTuple):
    """How a task's answers are drawn, and where they end."""

    sampler: Sampler
    until: tuple[str, ...]
    max_new_tokens: int


def style(task: str, settings: Mapping[str, Any], max_new_tokens: int) -> Style:
    """Returns what a task's generation_kwargs mean. Raises UserError for one that we lack."""
    try:
        left: dict[str, Any] = dict(normalize_gen_kwargs(dict(settings), max_new_tokens))
        until, count = tuple(filter(None, left.pop("until"))), left.pop("max_gen_toks")
        samples, temperature = left.pop("do_sample"), float(left.pop("temperature", 0))
        top_k, top_p = max(0, int(left.pop("top_k", 0) or 0)), float(left.pop("top_p", 1) or 1)
        if count < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise ValueError("max_gen_toks, temperature or top_p is out of range")
        if not all(isinstance(stop, str) for stop in until):
            raise ValueError("until must list strings")
    except (ValueError, TypeError) as error:
        raise UserError(f"tasks: the generation_kwargs of {task} are wrong: {error}") from None
    if lacking := {name: x for name, x in left.items() if x not in (None, _NEUTRAL.get(name))}:
        raise UserError(
            f"tasks: {task} generates with {shorten(lacking, 200)}, which is not supported. Remove "
            "that from its generation_kwargs, in a copy of its YAML file"
        )
    return Style(Sampler(temperature, top_k, top_p) if samples else Sampler(), until, count)


@dataclasses.dataclass(frozen=True)
class Answerer:
    """Answers prompts. `stop_tokens` end every answer."""

    config: Config
    decoder: Decoder
    mesh: Mesh
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]

    def answer(
        self,
        weights: Weights,
        prompts: Sequence[np.ndarray],
        how: Style,
        task: str,
        count_one: Callable[[], None],
    ) -> list[str]:
        """Returns the text of each prompt's answer, and calls `count_one` as each one ends.

        The engine prefills the whole pages of a shared prefix once. In sorted order, prompts that
        share one are neighbours.
        """
        order = sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())
        requests = [Request(prompts[index].tolist(), how.max_new_tokens) for index in order]
        capacity = cache_room.fitted_capacity(
            self.decoder,
            requests,
            [f"tasks: a prompt of {task}"] * len(requests),
            cache_room.most_rows(self.config.max_num_seqs),
            cache_room.free_bytes(self.mesh, self.decoder.model.abstract_params(self.mesh)),
        )
        sampler = dataclasses.replace(how.sampler, vocab_size=self.tokenizer.size)
        drawing = Drawing(sampler, self.stop_tokens, self.config.init_weights_seed)
        engine = Engine(self.decoder, weights, capacity, drawing)
        answers = {i: engine.add(request)[0] for i, request in zip(order, requests, strict=True)}
        for answer, _ in text.run(engine, self.tokenizer, how.until, streams=False):
            if answer.finish_reason:
                count_one()
        cut = sum(answer.finish_reason == "length" for answer in answers.values())
        log.info(
            f"Answered {len(prompts):,} prompts. Of their {sum(map(len, prompts)):,} tokens, "
            f"{engine.counts.prefilled_tokens:,} were prefilled. {cut:,} answers were ended by "
            f"their limit of {how.max_new_tokens:,} tokens"
        )
        return [self._text(answers[index], how.until) for index in range(len(prompts))]

    def _text(self, answer: Answer, until: Sequence[str]) -> str:
        """Returns an answer's text, up to its first stop string.

        As in lm-eval's `hf` model, it is decoded without its prompt and without special tokens.
        """
        tokenizer, vocabulary = self.tokenizer, self.tokenizer.vocabulary
        hidden = {token.id for token in tokenizer.added_tokens.values() if token.special}
        hidden |= {vocabulary.bos, vocabulary.eos}
        result = tokenizer.show([token for token in answer.tokens if token not in hidden])
        for stop in until:
            result = result.partition(stop)[0]
        return result
