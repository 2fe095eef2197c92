"""Builds a request to generate text, for `maxtext generate` and for the end of a run."""

import logging

import numpy as np

from maxtext.configs.rules import sampling
from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError, refuse
from maxtext.inference.sampling import Sampler
from maxtext.inference.text import Request, stop_tokens
from maxtext.jobs.setup import Setup
from maxtext.run.config import MakeHook, RunContext
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.state import model_params

MAX_TOKENS = 2**20  # Of the prompt and the answer together.
log = logging.getLogger(__name__)


def make_request(c: Config, tokenizer: Tokenizer | None) -> Request:
    """Returns the request. It checks the keys, so call it before weights are loaded or trained."""
    if tokenizer is None:
        raise UserError("generating needs a tokenizer: set tokenizer_type and tokenizer_path")
    sampler, prompt, count = _sampler(c), _prompt(c, tokenizer), c.max_new_tokens
    if c.trainable_position_size > 0:
        count = min(count, c.trainable_position_size - len(prompt) + 1)
    if count < 1 or len(prompt) + count > MAX_TOKENS:
        raise UserError(
            f"a prompt of {len(prompt):,} tokens and max_new_tokens={c.max_new_tokens} "
            f"are over the model's trainable_position_size, or the limit of {MAX_TOKENS:,}"
        )
    return Request(tokenizer, prompt, count, sampler)


def sampling_hooks(setup: Setup) -> list[MakeHook]:
    """Returns the hook of sample_after_training, or no hook if there is nothing to print."""
    if not setup.config.sample_after_training:
        return []
    if not setup.tokenizer:
        log.warning("sample_after_training prints nothing, as there is no tokenizer")
        return []
    request = make_request(setup.config, setup.tokenizer)

    def make_hook(run: RunContext) -> Hook:
        stops = stop_tokens(run.origin, request.tokenizer)

        def hook(done: CompletedStep) -> None:
            if done.is_last and not done.stop_requested:
                log.info("A sample from the model:")
                request.print_answer(run.job.model, model_params(done.state), stops)

        return Hook(hook)

    return [make_hook]


def _prompt(c: Config, tokenizer: Tokenizer) -> list[int]:
    text, first = c.prompt, tokenizer.prefix.tolist()
    try:
        text.encode()
        if c.use_chat_template:
            if not tokenizer.template:
                raise ValueError("use_chat_template needs a template; set chat_template_path")
            text, first = tokenizer.template.render([{"role": "user", "content": text}], True), []
        else:
            text = tokenizer.without_bos(text)
    except ValueError as error:
        raise UserError(f"prompt: {error}") from None
    if tokens := first + tokenizer.encode_marked([text])[0]:
        return tokens
    # With nothing to go on from, start where a document would.
    vocabulary = tokenizer.vocabulary
    start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
    if start is None:
        raise UserError("prompt is empty, and the tokenizer has no beginning token; give some text")
    return [start]


def _sampler(c: Config) -> Sampler:
    refuse(sampling.conflicts(c))
    is_greedy, top_p = c.decode_sampling_strategy == "greedy", c.decode_sampling_nucleus_p
    return Sampler(
        temperature=0 if is_greedy else c.decode_sampling_temperature,
        top_k=max(0, c.decode_sampling_top_k),
        top_p=1 if top_p == -1 else top_p,
        rng=np.random.default_rng(c.init_weights_seed),
    )
