"""Sets up the inference engine from the config, for `generate` and for sample_after_training."""

import collections
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext.configs.rules import sampling
from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError, refuse
from maxtext.inference import text
from maxtext.inference.capacity import Capacity
from maxtext.inference.decoder import PAGE, Decoder, Weights
from maxtext.inference.engine import Drawing, Engine
from maxtext.inference.requests import Answer, Request
from maxtext.inference.sampling import Sampler
from maxtext.inference.threads import AnyEngine, Syntax, with_threads
from maxtext.io import streams as standard_streams
from maxtext.jobs.builders import cache_room
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.builders.prompts import Prompt, prompt_of_the_key
from maxtext.jobs.setup import Setup
from maxtext.reporting import model_text
from maxtext.run.config import MakeHook, RunContext
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.state import model_params

MAX_TOKENS = 2**20  # Of the prompt and the answer together.
_SECONDS_OF_A_ROUND = 1  # So long may a signal or a progress bar have to wait.
_ENDINGS: dict[str | None, str] = {
    "stop_token": "at a stop token",
    "stop_string": "at a stop string",
    "stop_in_thread": "at a stop token inside a thread",
    "length": "at max_new_tokens, or the model's last position",
}
log = logging.getLogger(__name__)


class Generation:
    """A list of prompts, with the config's settings for answering them.

    The constructor checks them all, so call it before weights are loaded or trained. `context` is
    the model's context length, if its weights state one.

    Attributes:
      threads: the tags at which answers fork, if they do.
    """

    def __init__(
        self,
        c: Config,
        tokenizer: Tokenizer | None,
        prompts: Sequence[Prompt],
        context: int | None = None,
    ) -> None:
        refuse(sampling.conflicts(c))
        check_stops(c, tokenizer)
        self.threads = thread_syntax(c, tokenizer)
        self._config, self._tokenizer, self._seconds = c, tokenizer, 0.0
        self._requests = [_request(c, prompt, context) for prompt in prompts]
        self._places = [prompt.place for prompt in prompts]

    def capacity(self, decoder: Decoder, mesh: Mesh, resident: Any) -> Capacity:
        """Returns the sizes of an engine that fits beside the `resident` arrays."""
        rows = cache_room.most_rows(self._config.max_num_seqs)
        room = cache_room.free_bytes(mesh, resident)
        requests, forks = self._requests, self.threads is not None
        return cache_room.fitted_capacity(decoder, requests, self._places, rows, room, forks)

    def engine(
        self, decoder: Decoder, weights: Weights, capacity: Capacity, origin: Mapping[str, Any]
    ) -> AnyEngine:
        """Returns an engine for weights of this origin."""
        make = functools.partial(Engine, decoder, weights, capacity)
        return with_threads(make, self.drawing(origin), self.threads)

    def drawing(self, origin: Mapping[str, Any]) -> Drawing:
        """Returns how tokens are drawn, for weights of this origin."""
        c, tokenizer = self._config, self._tokenizer
        sampler = sampler_of_the_keys(c)
        if c.decode_sampling_strategy == "greedy":
            sampler = dataclasses.replace(sampler, temperature=0)
        return drawing_with(sampler, c, tokenizer, origin)

    def add_to(self, engine: AnyEngine, skipped: int = 0) -> list[Answer]:
        """Queues all answers but the first `skipped`, and returns them in order, still empty."""
        first, rest = divmod(skipped, self._config.num_return_sequences)
        return [
            answer
            for number, request in enumerate(self._requests[first:], first)
            for answer in engine.add(request, number, rest if number == first else 0)
        ]

    def rounds(
        self, engine: AnyEngine, streams: bool = False
    ) -> Iterator[list[tuple[Answer, str]]]:
        """Runs the engine. Yields the answers that grew in each call of it, with their new text."""
        started, stop_strings = time.perf_counter(), self._config.stop_strings or ()
        seconds: float | None = text.STREAMING_SECONDS if streams else _SECONDS_OF_A_ROUND
        # A stop string frees its row only after a round, so the clock would decide the batches.
        if not streams and (stop_strings or jax.process_count() > 1):
            seconds = None
        for grown in text.rounds(engine, self._tokenizer, stop_strings, seconds):
            self._seconds = time.perf_counter() - started
            yield grown

    def print_answers(self, engine: AnyEngine) -> list[Answer]:
        """Prints the answers one after another, as they come, and returns them."""
        answers, unprinted = self.add_to(engine), collections.defaultdict[Answer, str](str)
        queue, has_ended = collections.deque(answers), set[Answer]()
        for answer, new in itertools.chain.from_iterable(self.rounds(engine, streams=True)):
            unprinted[answer] += new
            has_ended |= {answer} if answer.finish_reason else set()
            while queue and queue[0] in has_ended:
                model_text.write(
                    unprinted.pop(queue.popleft(), "") + ("\n---\n" if queue else "\n")
                )
            if queue:
                model_text.write(unprinted.pop(queue[0], ""))
            if standard_streams.output_is_closed() and jax.process_count() == 1:
                break  # With other processes it goes on, as they would wait for this one.
        return answers

    def log_summary(self, engine: AnyEngine, answers: Sequence[Answer]) -> None:
        """Logs how the answers ended, what the cache saved, and the speed."""
        if engine.is_busy:  # The reader of standard output has gone.
            return
        counts, tokens = engine.counts, sum(len(answer.tokens) for answer in answers)
        endings = collections.Counter(_ENDINGS[answer.finish_reason] for answer in answers)
        if len(answers) == 1:
            log.info(f"The answer ended {next(iter(endings))}")
        else:
            log.info("Answers ended: " + "; ".join(f"{n:,} {how}" for how, n in endings.items()))
            given = sum(len(answer.request.prompt) for answer in answers)
            log.info(
                f"Prefilled {counts.prefilled_tokens:,} of their prompts' {given:,} tokens. At "
                f"most {counts.peak_rows:,} answers ran at once, and {counts.peak_pages:,} pages "
                f"of {PAGE} tokens were held"
            )
        if self.threads:
            log.info(
                f"Threads: {sum(len(answer.blocks) for answer in answers):,} blocks forked. Of "
                f"{tokens:,} tokens in total, {sum(own.critical_path for own in answers):,} are on "
                "the critical path"
            )
        seconds = self._seconds - counts.compile_seconds
        log.info(
            f"{tokens:,} tokens in {seconds:.2f} s, after {counts.compile_seconds:.1f} s of "
            f"compiling: {tokens / seconds:,.1f} tokens a second"
        )


def check_stops(c: Config, tokenizer: Tokenizer | None) -> None:
    """Raises UserError if the keys name an end of an answer that could never be found."""
    if c.stop_strings and tokenizer is None:
        raise UserError("stop_strings needs a tokenizer: set tokenizer_type and tokenizer_path")
    if (largest := max(c.stop_tokens or [0])) >= c.vocab_size:
        raise UserError(f"stop_tokens: token {largest} is outside vocab_size={c.vocab_size}")


def sampler_of_the_keys(c: Config) -> Sampler:
    """Returns the sampler with the keys' temperature, top-k and top-p, whatever the strategy."""
    top_k, top_p = max(0, c.decode_sampling_top_k), c.decode_sampling_nucleus_p
    return Sampler(c.decode_sampling_temperature, top_k, top_p=1 if top_p == -1 else top_p)


def drawing_with(
    sampler: Sampler, c: Config, tokenizer: Tokenizer | None, origin: Mapping[str, Any]
) -> Drawing:
    """Returns how a sampler draws the tokenizer's tokens, for weights of this origin."""
    stops = text.stop_tokens(origin, tokenizer) if c.stop_tokens is None else c.stop_tokens
    sampler = dataclasses.replace(sampler, vocab_size=tokenizer.size if tokenizer else None)
    return Drawing(sampler, tuple(stops), c.init_weights_seed)


def thread_syntax(c: Config, tokenizer: Tokenizer | None) -> Syntax | None:
    """Returns the tags at which answers fork, or None if they do not."""
    if not (c.parallel_threads and c.fork_threads):
        return None
    if tokenizer is None:
        raise UserError(
            "parallel_threads forks at tags that only a tokenizer knows: set tokenizer_type and "
            "tokenizer_path, or fork_threads=False"
        )
    return Syntax(tokenizer, c.force_conclusion)


def decoder_of_stored_weights(setup: Setup, mesh: Mesh) -> Decoder:
    """Returns the decoder for load_parameters_path. Weights that are bfloat16 there stay so.

    Widening them would change no result, and double both their memory and the time of a step.
    """
    c = setup.config
    if setup.is_all_bfloat16:
        c = c.model_copy(update={"weight_dtype": "bfloat16"})
    log.info(f"Decoding with {c.decode_weight_dtype or c.weight_dtype} weights")
    return Decoder(build_model(c, mesh), int8=c.decode_weight_dtype == "int8")


def context_of_weights(setup: Setup, given: Collection[str]) -> int | None:
    """Returns the longest prompt that a Hugging Face model, or a fine-tune of one, is made for.

    A model of our own states no such limit, unless its positions are learned. max_target_length
    raises it, if that is among the keys that were `given`.
    """
    if not setup.weights.origin.get("max_position_embeddings"):
        return None
    wanted = setup.config.max_target_length if "max_target_length" in given else 0
    return max(setup.weights.longest_position(0), wanted)


def warn_of_untrained_positions(setup: Setup, answers: Sequence[Answer]) -> None:
    """Counts, in a warning, the answers that went further than the weights ever did in training."""
    trained = setup.weights.longest_position(0)
    count = sum(len(own.request.prompt) + len(own.tokens) - 1 > trained for own in answers)
    if trained and count:
        log.warning(
            f"{count:,} of {len(answers):,} answers went past the {trained:,} positions that the "
            "model was trained on, where its text may be poor"
        )


def sampling_hooks(setup: Setup) -> list[MakeHook]:
    """Returns the hook of sample_after_training, or no hook if there is nothing to print."""
    if not setup.config.sample_after_training:
        return []
    if not setup.tokenizer:
        log.warning("sample_after_training prints nothing, as there is no tokenizer")
        return []
    prompt = prompt_of_the_key(setup.config, setup.tokenizer)
    work = Generation(setup.config, setup.tokenizer, [prompt])

    def make_hook(run: RunContext) -> Hook:
        decoder = Decoder(run.job.model, int8=setup.config.decode_weight_dtype == "int8")
        capacity = work.capacity(decoder, run.job.mesh, run.job.abstract_state())

        def hook(done: CompletedStep) -> None:
            if done.is_last and not done.stop_requested:
                log.info("A sample from the model:")
                weights = decoder.prepare(model_params(done.state))
                engine = work.engine(decoder, weights, capacity, run.origin)
                work.log_summary(engine, work.print_answers(engine))

        return Hook.on_metrics(hook)

    return [make_hook]


def _request(c: Config, prompt: Prompt, context: int | None) -> Request:
    place, tokens, count = prompt
    if not tokens:
        raise UserError(f"{place}: the prompt has no tokens; give some text")
    for token in min(tokens), max(tokens):
        if not 0 <= token < c.vocab_size:
            raise UserError(f"{place}: token {token} is outside vocab_size={c.vocab_size}")
    too_long = f"{place}: the prompt has {len(tokens):,} tokens, and the model's context"
    if (positions := c.trainable_position_size) > 0:
        if len(tokens) > positions:
            raise UserError(f"{too_long} is trainable_position_size={positions}; shorten it")
        count = min(count, positions - len(tokens) + 1)
    elif context and len(tokens) > context:
        raise UserError(
            f"{too_long} is {context:,}; shorten it, or raise max_target_length to try it anyway"
        )
    if len(tokens) + count > MAX_TOKENS:
        raise UserError(
            f"{place}: a prompt of {len(tokens):,} tokens and max_new_tokens={count} are over the "
            f"limit of {MAX_TOKENS:,}"
        )
    return Request(tokens, count, c.num_return_sequences)
