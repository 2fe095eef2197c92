"""Adapts our model to the `LM` interface of lm-evaluation-harness.

Text is tokenised, and cut to the context, just as in lm-eval's `hf` model, so the scores are equal.
"""

import collections
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from maxtext.commands.evaluate import answers
from maxtext.commands.evaluate.likelihood import Continuation, Likelihood, likelihoods
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError, shorten
from maxtext.inference import text
from maxtext.inference.decoder import Decoder
from maxtext.jobs.setup import Setup
from maxtext.models.weights import Tree
from maxtext.reporting import console

_TEXTS_AT_ONCE = 1024  # A tokenizer needs far more memory than the ids that it returns.
log = logging.getLogger(__name__)


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(self: "Harnessed", requests: Sequence[Instance]) -> Any:
        _ = self._params  # Loads the weights, which is not part of the time.
        started = time.perf_counter()
        results = method(self, requests)
        self.seconds += time.perf_counter() - started
        return results

    return run


class Harnessed(LM):
    """Answers lm-eval's three kinds of request. Every process is given all of them.

    Attributes:
      context: the most tokens that the model is given at once.
      seconds: spent on requests, with tokenising and compiling, but not loading the weights.
    """

    def __init__(
        self, setup: Setup, tokenizer: Tokenizer, decoder: Decoder, mesh: Mesh, context: int
    ) -> None:
        super().__init__()
        self.context, self.seconds = context, 0.0
        self._setup, self._tokenizer, self._decoder, self._mesh = setup, tokenizer, decoder, mesh

    @_timed
    def loglikelihood(self, requests: Sequence[Instance]) -> list[Likelihood]:
        """Returns the likelihood of each request's continuation, after its context."""
        # A context's last white space goes with the continuation, as tokens start with a space.
        pairs = [request.args for request in requests]
        contexts = self._encode(context.rstrip() for context, _ in pairs)
        wholes = self._encode(context + rest for context, rest in pairs)
        continuations, cut = [], collections.Counter[str]()
        for request, before, whole in zip(requests, contexts, wholes, strict=True):
            after = whole[len(before) :]
            if not (request.args[0] and len(before)):
                before, after = self._at_the_start(whole)
            if not 0 < len(after) <= self.context:
                raise UserError(self._why_unscorable(request, len(after)))
            tokens = np.concatenate([before, after])
            cut[request.task_name] += len(tokens) > self.context + 1
            continuations.append(Continuation(tokens[-self.context - 1 :], len(after)))
        self._warn_of(cut)
        return self._score(continuations)

    @_timed
    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        """Returns the log-probability of each request's text, in windows as long as the context."""
        windows, owners = [], []
        for index, tokens in enumerate(self._encode(request.args[0] for request in requests)):
            found = utils.get_rolling_token_windows(tokens.tolist(), self._start, self.context, 1)
            for inputs, scored in found:
                windows.append(Continuation(np.array(inputs + scored[-1:], np.int32), len(scored)))
                owners.append(index)
        totals = [0.0] * len(requests)
        for index, result in zip(owners, self._score(windows), strict=True):
            totals[index] += result.logprob
        return totals

    @_timed
    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        """Returns the text that follows each request's prompt, up to a stop string or token."""
        c = self._setup.config
        groups = collections.defaultdict[answers.Style, dict[int, np.ndarray]](dict)
        prompts, cut = self._encode(own.args[0] for own in requests), collections.Counter[str]()
        for index, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            how = answers.style(request.task_name, request.args[1], c.max_new_tokens)
            room = self.room_for_a_prompt(request.task_name, how)
            cut[request.task_name] += len(prompt) > room
            groups[how][index] = (
                prompt[-room:] if len(prompt) else np.array([self._start], np.int32)
            )
        self._warn_of(cut)
        answerer = answers.Answerer(c, self._decoder, self._mesh, self._tokenizer, self._stops)
        weights = self._decoder.prepare(self._params, donate=True)
        del self._params  # Another kind of request loads them again.
        texts, done = dict[int, str](), itertools.count(1)
        with console.progress("Generating") as show:
            for how, own in groups.items():
                task = requests[min(own)].task_name
                found = answerer.answer(
                    weights, [*own.values()], how, task, lambda: show(next(done) / len(requests))
                )
                texts.update(zip(own, found, strict=True))
        return [texts[index] for index in range(len(requests))]

    def room_for_a_prompt(self, task: str, how: answers.Style) -> int:
        """Returns the tokens of the context that an answer leaves. Raises UserError for none."""
        if how.max_new_tokens >= self.context:
            raise UserError(
                f"tasks: {task} generates up to {how.max_new_tokens:,} tokens, which leaves no "
                f"room for a prompt in the context of {self.context:,}; raise max_target_length"
            )
        return self.context - how.max_new_tokens

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Returns a conversation as text: up to a new reply, or else to the end of its last one."""
        assert self._tokenizer.template
        try:
            rendered = self._tokenizer.template.render(chat_history, add_generation_prompt)
        except ValueError as error:
            raise UserError(f"use_chat_template: {error}") from None
        if add_generation_prompt:
            return rendered
        last = chat_history[-1]["content"]
        if (start := rendered.rfind(last.strip())) < 0:
            raise UserError(f"use_chat_template: the template leaves out {shorten(last)}")
        keeps_its_end = rendered.startswith(last.lstrip(), start)  # Many templates trim a message.
        return rendered[: start + len(last.lstrip() if keeps_its_end else last.strip())]

    @property
    def tokenizer_name(self) -> str:
        """Names the tokenizer and its template, for lm-eval's cache of requests."""
        return self._tokenizer.fingerprint + self._tokenizer.template_fingerprint

    @functools.cached_property
    def _params(self) -> Tree:
        return self._setup.load_parameters(self._decoder.model, self._mesh)

    @property
    def _start(self) -> int:
        """The token that stands for an empty context."""
        vocabulary = self._tokenizer.vocabulary
        if (token := vocabulary.eos if vocabulary.bos is None else vocabulary.bos) is None:
            raise UserError(
                "tasks: a text without a context is scored after the tokenizer's beginning or end "
                "token, and this tokenizer has neither"
            )
        return token

    @property
    def _stops(self) -> tuple[int, ...]:
        c, origin = self._setup.config, self._setup.weights.origin
        if c.stop_tokens is not None:
            return tuple(c.stop_tokens)
        if c.use_chat_template:
            return tuple(text.stop_tokens(origin, self._tokenizer))
        found = *text.stop_tokens(origin, None), self._tokenizer.vocabulary.eos
        return tuple(token for token in dict.fromkeys(found) if token is not None)

    def _encode(self, texts: Iterable[str]) -> list[np.ndarray]:
        """Returns the tokens of a document that starts with each text. Equal texts share them."""
        tokenizer, texts, found = self._tokenizer, list(texts), {}
        distinct = iter(dict.fromkeys(texts))
        while some := list(itertools.islice(distinct, _TEXTS_AT_ONCE)):
            encoded = tokenizer.marked_ids([tokenizer.without_bos(own) for own in some])
            for own, ids in zip(some, encoded, strict=True):
                found[own] = np.concatenate([tokenizer.prefix, ids])
        return [found[own] for own in texts]

    def _at_the_start(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a context of one token for a text that has none, and the text's own tokens."""
        first = np.array([self._start], np.int32)
        return first, tokens[1:] if np.array_equal(tokens[:1], first) else tokens

    def _score(self, continuations: Sequence[Continuation]) -> list[Likelihood]:
        if not continuations:
            return []
        with console.progress("Scoring") as show:
            return likelihoods(self._decoder.model, self._params, self._mesh, continuations, show)

    def _why_unscorable(self, request: Instance, count: int) -> str:
        start = f"tasks: in question {request.doc_id} of {request.task_name}, the continuation"
        if count:
            return (
                f"{start} has {count:,} tokens, and the context {self.context:,}; raise "
                "max_target_length"
            )
        return (
            f"{start} {shorten(request.args[1])} adds no token to its context; fill it in, or part "
            "the two with a target_delimiter"
        )

    def _warn_of(self, cut: collections.Counter[str]) -> None:
        for task, count in (+cut).items():
            log.warning(
                f"{count:,} requests of {task} lose their first tokens, to fit the context of "
                f"{self.context:,}. max_target_length sets another"
            )
