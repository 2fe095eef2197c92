"""Parallel reasoning: generates the threads of a model's <Parallel> blocks side by side.

When the model has written a list of <Outlines>, its answer forks into one thread for each outline.
Each thread continues the text so far, and does not see the other threads. When all have ended, they
are joined, one after another, into the answer. The text after the block must see them all, so all
but the first are prefilled again. Every decision follows from an answer's own tokens, so the answer
does not depend on what else the engine holds.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence

from maxtext.data.text.tokenizers import Tokenizer
from maxtext.inference import programs
from maxtext.inference.engine import Counts, Drawing, Engine
from maxtext.inference.requests import Answer, FinishReason, Request

MAX_THREADS = 64  # Of one block. With more outlines, the model goes on in sequence.
MAX_BLOCKS = 32  # An answer ends where it would fork once more.
_NUMBER = re.compile(r"\s*(\d+(?:\.\d+)*)\s*:")
_TOKENS_OF_A_NUMBER = 16


@dataclasses.dataclass(frozen=True)
class Syntax:
    """The tags of a tokenizer, and the text that is forced around threads."""

    tokenizer: Tokenizer
    opens_conclusion: bool = False

    def tag(self, text: str) -> int:
        """Returns the id of a tag, such as "</Thread>"."""
        return self.tokenizer.added[text]

    def ids(self, text: str) -> list[int]:
        """Returns the ids of text that follows a tag."""
        return self.tokenizer.encode_rest(text).tolist()

    def numbers(self, tokens: Sequence[int]) -> list[str]:
        """Returns the numbers of the outlines that the tokens end with; none if they do not."""
        opening, closing, outline = map(self.tag, ("<Outlines>", "</Outlines>", "<Outline>"))
        if tokens[-1] != closing:
            return []
        earlier = range(len(tokens) - 2, -1, -1)
        start = next((at for at in earlier if tokens[at] in (opening, closing)), None)
        if start is None or tokens[start] != opening:
            return []
        starts = [at + 1 for at in range(start, len(tokens)) if tokens[at] == outline]
        texts = (self.tokenizer.show(list(tokens[at : at + _TOKENS_OF_A_NUMBER])) for at in starts)
        numbers = list(dict.fromkeys(found[1] for found in map(_NUMBER.match, texts) if found))
        return numbers if len(numbers) <= MAX_THREADS else []


@dataclasses.dataclass
class _Thread:
    """A thread's forced header, and what was drawn after it."""

    header: list[int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class _Rollout:
    """An answer in progress, with the unfinished pieces of it that the inner engine is generating.

    Attributes:
      answer: the joined text.
      pieces: each with its thread, or with None for the one that continues the text in sequence.
      start: the length of the answer when that one began.
      threads: of the block that is open.
    """

    answer: Answer
    pieces: dict[Answer, _Thread | None] = dataclasses.field(default_factory=dict)
    start: int = 0
    threads: list[_Thread] = dataclasses.field(default_factory=list)

    @property
    def context(self) -> list[int]:
        return [*self.answer.request.prompt, *self.answer.tokens]

    @property
    def room(self) -> int:
        return self.answer.request.max_new_tokens - len(self.answer.tokens)


class ThreadedEngine:
    """Wraps an `Engine`, with the same methods, so that answers can fork into parallel threads.

    An answer holds the joined text, which max_new_tokens limits. A block's threads are added to it
    only when all of them have ended. Make one with `with_threads`.
    """

    def __init__(self, engine: Engine, syntax: Syntax, stop_tokens: Sequence[int]) -> None:
        """`stop_tokens` are those that end an answer."""
        self._engine, self._syntax, self._stop_tokens = engine, syntax, stop_tokens
        self._owners: dict[Answer, _Rollout] = {}  # By the engine's answer.
        self._ended, self._requests = list[Answer](), 0  # Those that `advance` has yet to return.
        self._newline, self._close = syntax.ids("\n"), syntax.tag("</Thread>")
        self._after_block = syntax.ids("\n<Conclusion>\n" if syntax.opens_conclusion else "\n")
        self._end_of_block = syntax.ids("\n</Parallel>")

    @property
    def counts(self) -> Counts:
        """See `Engine.counts`."""
        return self._engine.counts

    @property
    def is_busy(self) -> bool:
        """See `Engine.is_busy`."""
        return self._engine.is_busy or bool(self._ended)

    def generate(self, requests: Iterable[Request]) -> list[Answer]:
        """See `Engine.generate`."""
        answers = [answer for request in requests for answer in self.add(request)]
        while self.is_busy:
            self.advance()
        return answers

    def add(self, request: Request, number: int | None = None, skipped: int = 0) -> list[Answer]:
        """See `Engine.add`. Until an answer forks, its draws are those of the plain engine."""
        number = self._requests if number is None else number
        self._requests = number + 1
        rollouts = [_Rollout(Answer(request, number, i)) for i in range(skipped, request.answers)]
        if self._syntax.numbers(request.prompt):
            for rollout in rollouts:
                self._go_on(rollout)
            self._ended += [own.answer for own in rollouts if own.answer.finish_reason]
        else:
            pausing = dataclasses.replace(request, final_tokens=self._stop_tokens)
            pieces = self._engine.add(pausing, number, skipped)
            for rollout, piece in zip(rollouts, pieces, strict=True):
                rollout.pieces[piece], self._owners[piece] = None, rollout
        return [rollout.answer for rollout in rollouts]

    def advance(self, steps: int = programs.MAX_STEPS) -> list[Answer]:
        """See `Engine.advance`. An answer whose threads are running is returned as it was."""
        worked, self._ended = dict.fromkeys(self._ended), []
        for piece in self._engine.advance(steps):
            rollout = self._owners[piece]
            answer, thread = rollout.answer, rollout.pieces[piece]
            worked[answer] = None
            if thread is None:
                answer.tokens[rollout.start :] = piece.tokens
                answer.logprobs[rollout.start :] = piece.logprobs
            if not piece.finish_reason:
                continue
            del rollout.pieces[piece], self._owners[piece]
            if thread is not None:
                thread.tokens += piece.tokens
                thread.logprobs += piece.logprobs
                if not rollout.pieces:
                    self._run_threads(rollout)
            elif piece.tokens[-1] in self._stop_tokens:
                answer.finish_reason = "stop_token"
            else:
                self._go_on(rollout)
        return list(worked)

    def cut(self, answer: Answer, length: int, reason: FinishReason) -> None:
        """See `Engine.cut`."""
        for piece in [piece for piece, own in self._owners.items() if own.answer is answer]:
            self._engine.cut(piece, len(piece.tokens), reason)
            del self._owners[piece]
        answer.cut(length, reason)

    def _go_on(self, rollout: _Rollout) -> None:
        """Forks if the text ends with outlines, and else continues it in sequence."""
        numbers = self._syntax.numbers(rollout.context)
        if not rollout.room or (numbers and len(rollout.answer.blocks) == MAX_BLOCKS):
            rollout.answer.finish_reason = "length"
        elif numbers:
            rollout.threads = [_Thread(self._syntax.ids(f"<Thread>\n{n}:")) for n in numbers]
            self._run_threads(rollout)
        else:
            rollout.start = len(rollout.answer.tokens)
            self._request(rollout, None, rollout.context, rollout.room, branch=0)

    def _run_threads(self, rollout: _Rollout) -> None:
        """Gives each open thread an even share of the room that is left, or else joins them.

        A thread that uses up its share comes here again, for what its siblings have left over.
        """
        threads, ends = rollout.threads, (self._close, *self._stop_tokens)
        taken = sum(len(own.header) + len(own.tokens) + 1 for own in threads) + len(self._newline)
        spare = rollout.room - taken - max(len(self._after_block), len(self._end_of_block))
        going = [i for i, own in enumerate(threads) if not own.tokens or own.tokens[-1] not in ends]
        if going and spare >= len(going):
            for index in going:
                own = threads[index]
                prompt = [*rollout.context, *self._newline, *own.header, *own.tokens]
                self._request(rollout, own, prompt, spare // len(going), branch=index)
        elif threads[0].tokens:
            self._join(rollout)
        else:
            rollout.answer.finish_reason = "length"

    def _join(self, rollout: _Rollout) -> None:
        """Adds the threads to the text. If one has not closed itself, the answer ends there."""
        answer, spans = rollout.answer, []
        ending: FinishReason | None = None
        answer.force(self._newline)
        for thread in rollout.threads:
            start = len(answer.tokens)
            answer.force(thread.header)
            answer.tokens += thread.tokens
            answer.logprobs += thread.logprobs
            if thread.tokens[-1] in self._stop_tokens:
                answer.unwritten.add(len(answer.tokens) - 1)
                ending = ending or "stop_in_thread"
            elif thread.tokens[-1] != self._close:
                ending = "length"
            answer.force([self._close] * (thread.tokens[-1] != self._close))
            spans.append((start, len(answer.tokens)))
        answer.blocks.append(spans)
        answer.force(self._end_of_block if ending else self._after_block)
        if ending:
            answer.finish_reason = ending
        else:
            self._go_on(rollout)

    def _request(
        self, rollout: _Rollout, thread: _Thread | None, prompt: list[int], most: int, branch: int
    ) -> None:
        """Queues a thread, or the text between blocks, in the inner engine.

        Branch 0 has the answer's own random key, so a block's first thread is sampled just as it
        would be without forking.
        """
        answer = rollout.answer
        final = (*self._stop_tokens, self._close) if branch else self._stop_tokens
        request = Request(prompt, most, answers=answer.number + 1, final_tokens=final)
        (piece,) = self._engine.add(request, answer.request_number, answer.number, is_urgent=True)
        piece.branch = branch
        rollout.pieces[piece], self._owners[piece] = thread, rollout


AnyEngine = Engine | ThreadedEngine


def with_threads(
    make_engine: Callable[[Drawing], Engine], drawing: Drawing, syntax: Syntax | None
) -> AnyEngine:
    """Returns an engine for this drawing, whose answers fork if there is a syntax."""
    if syntax is None:
        return make_engine(drawing)
    pauses = syntax.tag("</Outlines>"), syntax.tag("</Thread>")
    pausing = dataclasses.replace(drawing, stop_tokens=(*drawing.stop_tokens, *pauses))
    return ThreadedEngine(make_engine(pausing), syntax, drawing.stop_tokens)
