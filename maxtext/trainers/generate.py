"""Continues a prompt, or answers a user's turn, and prints the text as it comes."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.models.generation import Decoding
from maxtext.models.model import Model
from maxtext.models.sampling import Sampler
from maxtext.models.weights import Tree
from maxtext.trainers import devices, pretrained
from maxtext.trainers.inputs import Inputs, with_room_for_tags

MAX_TOKENS = 2**20  # Of the prompt and the answer together.
log = logging.getLogger(__name__)


def generate(config: Config) -> None:
    pretrained.require(config, "generate")
    config = with_room_for_tags(config)
    request = Request(config, Inputs(config).tokenizer, pretrained.origin(config))
    with devices.on_mesh(config) as mesh:
        model = devices.build_model(config, mesh)
        request.answer(model, pretrained.load_parameters(config, model, mesh))


class Request:
    """Making one checks the keys, before any weight is loaded or trained."""

    def __init__(self, c: Config, tokenizer: Tokenizer | None, origin: dict[str, Any]) -> None:
        if tokenizer is None:
            raise UserError("generating needs a tokenizer: set tokenizer_type and tokenizer_path")
        self._tokenizer, self._sampler = tokenizer, _sampler(c)
        self._prompt, self._stops = _prompt(c, tokenizer), pretrained.stop_tokens(origin, tokenizer)
        self._count = c.max_new_tokens
        if c.trainable_position_size > 0:
            self._count = min(self._count, c.trainable_position_size - len(self._prompt) + 1)
        if self._count < 1 or len(self._prompt) + self._count > MAX_TOKENS:
            raise UserError(
                f"a prompt of {len(self._prompt):,} tokens and max_new_tokens={c.max_new_tokens} "
                f"are over the model's trainable_position_size, or the limit of {MAX_TOKENS:,}"
            )

    def answer(self, model: Model, params: Tree) -> None:
        for piece in self._pieces(self._tokens(model, params)):
            if sys.stdout.isatty():  # A model's text must not steer the terminal.
                piece = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", piece)
            if jax.process_index() == 0:
                print(piece, end="", flush=True)
        log.info(self._ending)

    def _tokens(self, model: Model, params: Tree) -> Iterator[int]:
        decoding = Decoding(model, params, len(self._prompt) + self._count)
        fed, started = self._prompt, time.perf_counter()
        cause = "max_new_tokens, or the model's last position, was reached"
        count = 0
        while count < self._count:
            # Rows beyond the tokenizer's are padding, and have no text.
            fed = [self._sampler(decoding.feed(fed)[: self._tokenizer.size])]
            if fed[0] in self._stops:
                cause = "the model ended its text"
                break
            count += 1
            yield fed[0]
        seconds = time.perf_counter() - started
        self._ending = f"{count} tokens in {seconds:.1f} s, with compiling; {cause}"

    def _pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """A token's text can depend on its neighbours, so each is decoded after those before it."""
        ids, shown = self._prompt[-4:], len(self._tokenizer.show(self._prompt[-4:]))
        for token in tokens:
            ids.append(token)
            text = self._tokenizer.show(ids)
            if not text.endswith("\ufffd"):  # Else a character may be incomplete.
                yield text[shown:]
                ids = ids[-4:]
                shown = len(self._tokenizer.show(ids))
        yield self._tokenizer.show(ids)[shown:] + "\n"


def _prompt(c: Config, tokenizer: Tokenizer) -> list[int]:
    text, first = c.prompt, tokenizer.prefix.tolist()
    try:
        text.encode()
        if c.use_chat_template:
            if not tokenizer.template:
                raise ValueError("use_chat_template needs a template; set chat_template_path")
            text, first = tokenizer.template.render([{"role": "user", "content": text}], True), []
    except ValueError as error:
        raise UserError(f"prompt: {error}") from None
    tokens = first + tokenizer.encode_marked([text])[0]
    # With nothing to go on from, start where a document would.
    ends = [i for i in (tokenizer.vocabulary.bos, tokenizer.vocabulary.eos) if i is not None]
    if not (tokens := tokens or ends[:1]):
        raise UserError("prompt is empty, and the tokenizer has no beginning token; give some text")
    return tokens


def _sampler(c: Config) -> Sampler:
    strategy, top_k = c.decode_sampling_strategy, c.decode_sampling_top_k
    top_p, temperature = c.decode_sampling_nucleus_p, c.decode_sampling_temperature
    for key, is_set, is_valid, readers in (
        ("top_k", top_k > 0, True, ("topk", "composite")),
        ("nucleus_p", top_p != -1, 0 < top_p <= 1, ("nucleus", "composite")),
    ):
        if strategy in readers and not (is_set and is_valid):
            allowed = "1 or more" if key == "top_k" else "above 0, and up to 1"
            raise UserError(
                f"decode_sampling_strategy={strategy} needs decode_sampling_{key}: {allowed}"
            )
        if is_set and strategy not in readers:
            raise UserError(f"decode_sampling_{key} needs decode_sampling_strategy={readers[0]}")
    if strategy == "greedy" and temperature not in (0, 1):
        raise UserError("decode_sampling_temperature needs decode_sampling_strategy=weighted")
    rng = np.random.default_rng(c.init_weights_seed)
    return Sampler(0 if strategy == "greedy" else temperature, max(0, top_k), abs(top_p), rng)
