"""The model's side of a chat: from a conversation to a streamed answer."""

import bisect
import collections
import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator

from jax.sharding import Mesh

from maxtext.data.conversations.chat import Chat
from maxtext.data.conversations.conversation import Conversation
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.inference import text
from maxtext.inference.continuing import ContinuingEngine
from maxtext.inference.decoder import PAGE, Decoder
from maxtext.inference.engine import Drawing
from maxtext.inference.requests import Request
from maxtext.inference.threads import AnyEngine, with_threads
from maxtext.io import streams
from maxtext.jobs import generation
from maxtext.jobs.builders import cache_room
from maxtext.jobs.generation import Generation
from maxtext.jobs.setup import Setup

# The cache is made whole at the start, as growing it would compile again. At a model's full
# context, it could take many times the memory of the weights.
_USUAL_CONTEXT = 8192
_MOST_CHARACTERS_OF_A_TOKEN = 256
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Context:
    """The most tokens that a conversation may have, and advice for a user who needs more."""

    tokens: int
    advice: str


@dataclasses.dataclass(frozen=True)
class Reply:
    """An answer, and what it cost.

    Attributes:
      text: as it was shown.
      cut_by: what ended it before the model did, to complete "The answer was cut ..."; or "".
      summary: the tokens that were read, cached and written, in words.
    """

    text: str
    cut_by: str
    summary: str


class Speaker:
    """Generates the answers of a chat, and reuses the KV cache from one turn to the next.

    Attributes:
      is_greedy: a conversation has only one answer.
      was_interrupted: Ctrl-C was pressed during the last answer.
      notes: counts warnings for the user, such as about content that the template left out.
    """

    def __init__(
        self, setup: Setup, tokenizer: Tokenizer, engine: AnyEngine, context: Context
    ) -> None:
        c = self._config = setup.config
        self.is_greedy = c.decode_sampling_strategy == "greedy" or not c.decode_sampling_temperature
        self.was_interrupted, self.notes = False, collections.Counter[str]()
        self._chat, self._engine, self._context = Chat(tokenizer, False), engine, context
        self._trained_positions = setup.weights.longest_position(0)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens to answer. Raises UserError if the model cannot be given them."""
        longest = max(len(message.content) for message in conversation.messages)
        if longest > _MOST_CHARACTERS_OF_A_TOKEN * self._context.tokens:  # Too long to tokenise.
            raise self._too_long(f"a message has {longest:,} characters", conversation)
        try:
            tokens = self._chat.prompt(conversation, self.notes)
        except ValueError as error:
            fix = '/system "" or ' if conversation.has_system else ""
            raise UserError(f"{error}. Nothing was sent; try {fix}/undo or /clear") from None
        if not tokens:
            raise UserError("the chat template writes nothing for this; set chat_template_path")
        if len(tokens) > self._context.tokens:
            raise self._too_long(
                f"the conversation would have {len(tokens):,} tokens", conversation
            )
        return tokens

    def answer(self, prompt: list[int], attempt: int, show: Callable[[str], None]) -> Reply:
        """Streams an answer to `show`, until it ends or Ctrl-C is pressed.

        It is the answer of `maxtext generate` with this `attempt` as its answer_index.
        """
        c, engine, room = self._config, self._engine, self._context.tokens - len(prompt) + 1
        request = Request(prompt, min(c.max_new_tokens, room), answers=attempt + 1)
        (answer,) = engine.add(request, number=0, skipped=attempt)
        before, pieces, started = engine.counts.prefilled_tokens, [], time.perf_counter()
        rounds = text.rounds(
            engine, self._chat.tokenizer, c.stop_strings or (), text.STREAMING_SECONDS
        )
        with self._noting_ctrl_c():
            for grown in rounds:
                for _, piece in grown:
                    pieces.append(piece)
                    show(piece)
                if (self.was_interrupted or streams.output_is_closed()) and engine.is_busy:
                    engine.cut(answer, len(answer.tokens), "interrupted")
        if 0 < self._trained_positions < len(prompt) + len(answer.tokens) - 1:
            past = f"more than the {self._trained_positions:,} tokens that the model was trained on"
            self.notes[f"{past}, so its text may be poor"] += 1
        cut_by = ""
        if answer.finish_reason == "interrupted":
            cut_by = "by Ctrl-C"
        elif answer.finish_reason == "length" and c.max_new_tokens < room:
            cut_by = f"at max_new_tokens={c.max_new_tokens}"
        elif answer.finish_reason == "length":
            cut_by = (
                f"at the end of the context of {self._context.tokens:,} tokens; /clear frees it"
            )
        # The prompt's last token is read by the first step of decoding.
        read = engine.counts.prefilled_tokens - before + bool(answer.tokens)
        summary = (
            f"read {read:,} of {len(prompt):,} tokens, and wrote {len(answer.tokens):,}, in "
            f"{time.perf_counter() - started:.1f} s"
        )
        return Reply("".join(pieces), cut_by, summary)

    def _too_long(self, size: str, conversation: Conversation) -> UserError:
        has_turns = any(message.role == "assistant" for message in conversation.messages)
        way_on = "Make room with /undo or /clear, or shorten" if has_turns else "Shorten"
        return UserError(
            f"{size}, and the context is {self._context.tokens:,} tokens, so nothing was sent. "
            f"{way_on} the message. {self._context.advice}"
        )

    @contextlib.contextmanager
    def _noting_ctrl_c(self) -> Iterator[None]:
        """Makes Ctrl-C set `was_interrupted`, and not raise KeyboardInterrupt.

        Each call of the engine consumes the cache and returns a new one. An exception between the
        two would lose it.
        """
        self.was_interrupted = False
        with contextlib.ExitStack() as cleanup:
            if threading.current_thread() is threading.main_thread():
                usual = signal.signal(signal.SIGINT, self._note_ctrl_c)
                cleanup.callback(signal.signal, signal.SIGINT, usual)
            yield

    def _note_ctrl_c(self, *_: object) -> None:
        self.was_interrupted = True


def load(setup: Setup, tokenizer: Tokenizer, mesh: Mesh, given: Collection[str]) -> Speaker:
    """Loads the weights, and compiles all that a chat will run. `given` are the user's keys."""
    work = Generation(setup.config, tokenizer, prompts=[])
    decoder = generation.decoder_of_stored_weights(setup, mesh)
    context = _fitted(_wanted_context(setup, given), decoder, mesh)
    weights = decoder.prepare(setup.load_parameters(decoder.model, mesh), donate=True)
    log.info(f"Compiling for a context of {context.tokens:,} tokens")

    def warm_engine(drawing: Drawing) -> ContinuingEngine:
        engine = ContinuingEngine(decoder, weights, context.tokens, drawing)
        engine.warm_up()
        return engine

    # It has one row, so threads take turns. Each still sees none of the others.
    engine = with_threads(warm_engine, work.drawing(setup.weights.origin), work.threads)
    return Speaker(setup, tokenizer, engine, context)


def _wanted_context(setup: Setup, given: Collection[str]) -> Context:
    c = setup.config
    own = generation.context_of_weights(setup, given) or _USUAL_CONTEXT
    tokens = c.max_target_length if "max_target_length" in given else min(own, _USUAL_CONTEXT)
    if 0 < c.trainable_position_size <= tokens:
        return Context(c.trainable_position_size, "The model has no more positions")
    if tokens > generation.MAX_TOKENS:
        raise UserError(
            f"max_target_length={tokens} is over the limit of {generation.MAX_TOKENS:,}"
        )
    trained = setup.weights.longest_position(0)
    beyond = f", though the model was trained on {trained:,}" if 0 < trained <= tokens else ""
    return Context(tokens, f"A chat with a larger max_target_length takes more{beyond}")


def _fitted(wanted: Context, decoder: Decoder, mesh: Mesh) -> Context:
    """Returns the context, or the most of it whose cache fits beside the weights."""
    room = cache_room.free_bytes(mesh, decoder.model.abstract_params(mesh))
    sizes = range(1, -(-wanted.tokens // PAGE) + 1)
    pages = bisect.bisect_right(sizes, room, key=lambda count: decoder.cache_bytes(1 + count, 2))
    if pages == len(sizes):
        return wanted
    fix = "decode_weight_dtype=int8, or more devices with ici_tensor_parallelism, would leave more"
    if not pages:
        raise UserError(f"the weights leave no memory for a chat's cache; {fix}")
    log.warning(f"The memory holds a context of only {pages * PAGE:,} tokens; {fix}")
    return Context(pages * PAGE, f"The memory holds no more; {fix}")
