"""Continuous batching: decodes many requests at once, and refills rows as answers finish.

An answer is given all the pages that it may need when it starts, so none is ever preempted. Every
decision follows from the requests and the sampled tokens, so all processes of a job decide alike
without communicating.
"""

import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxtext.errors import Overflow
from maxtext.inference import chunks, programs
from maxtext.inference.capacity import Capacity, fewest_pages, pages_of_an_answer
from maxtext.inference.decoder import PAGE, Decoder, Weights
from maxtext.inference.kept_states import KeptStates, Place
from maxtext.inference.pages import SCRAP, Pages
from maxtext.inference.requests import Answer, FinishReason, Request
from maxtext.inference.sampling import Sampler, answer_key


class Fork(NamedTuple):
    """A copy within the cache: of one row's state, and of one page unless the pages are SCRAP."""

    source_row: int
    target_row: int
    source_page: int = SCRAP
    target_page: int = SCRAP


@dataclasses.dataclass(frozen=True)
class Drawing:
    """The settings for sampling tokens, and the tokens that end an answer.

    Another `seed` or `step` gives other samples, and needs no new compilation.
    """

    sampler: Sampler = dataclasses.field(default_factory=Sampler)
    stop_tokens: tuple[int, ...] = ()
    seed: int = 0
    step: int = 0

    def key_of(self, answer: Answer) -> int:
        """Returns the key of an answer's draws."""
        return answer_key(self.seed, self.step, answer.request_number, answer.number, answer.branch)


@dataclasses.dataclass
class Counts:
    """What an engine has done so far. A prompt's last token is decoded, not prefilled."""

    prefilled_tokens: int = 0
    drawn_tokens: int = 0
    steps: int = 0
    peak_rows: int = 0
    peak_pages: int = 0
    compile_seconds: float = 0


@dataclasses.dataclass(eq=False)
class _Waiting:
    """A request's answers that have no row yet, and its prompt's pages once it is prefilled."""

    request: Request
    answers: collections.deque[Answer]
    is_urgent: bool = False
    pages: list[int] | None = None


@dataclasses.dataclass(frozen=True)
class Running:
    """An answer that is being decoded in a row, with its page table and its random key."""

    answer: Answer
    pages: list[int]
    key: int

    @property
    def cached_tokens(self) -> list[int]:
        """The tokens that the row has in the cache: all but the last that was drawn."""
        return [*self.answer.request.prompt, *self.answer.tokens][:-1]


def shares_prefixes(decoder: Decoder) -> bool:
    """Returns whether sequences can share a prefix just by sharing its pages.

    They cannot if a layer, such as a delta net, also keeps a state for each row.
    """
    return decoder.cache_bytes(1, 1) == decoder.cache_bytes(1, 2)


class Engine:
    """Generates answers to requests with one set of weights, and owns their paged cache.

    Call `generate`; or `add` and `advance` in any order, to stream or to react to what is drawn.
    The pages of a finished answer stay until their room is needed, so a request that continues it,
    such as a later turn, prefills only the rest. If a layer keeps a state for each row, that holds
    only with `Capacity.kept_states`. For new weights, make a new engine. The mesh must be current.
    """

    def __init__(
        self, decoder: Decoder, weights: Weights, capacity: Capacity, drawing: Drawing
    ) -> None:
        self.counts = Counts()
        self._decoder, self._weights = decoder, weights
        self._capacity, self._drawing = capacity, drawing
        self._shares_prefixes = shares_prefixes(decoder)
        self._cache = decoder.empty_cache(*capacity.cache_size)
        self._pages = Pages(capacity.pages, PAGE)
        self._kept = KeptStates(capacity)
        self._running: dict[int, Running] = {}  # By row.
        self._waiting = collections.deque[_Waiting]()
        self._requests, self._compiled = 0, set[tuple[Any, int]]()

    @property
    def is_busy(self) -> bool:
        """Whether any answer has not ended."""
        return bool(self._running or self._waiting)

    def generate(self, requests: Iterable[Request]) -> list[Answer]:
        """Returns the finished answers to the requests, in their order."""
        answers = [answer for request in requests for answer in self.add(request)]
        while self.is_busy:
            self.advance()
        return answers

    def add(
        self, request: Request, number: int | None = None, skipped: int = 0, is_urgent: bool = False
    ) -> list[Answer]:
        """Queues a request, and returns its answers, which `advance` fills.

        The random keys depend on the request's `number`, which by default counts the requests
        added. Its first `skipped` answers are not generated. Together, these let interrupted work
        resume with the same samples. An urgent request goes ahead of the others that have not
        begun.
        """
        if min(len(request.prompt), request.max_new_tokens, request.answers - skipped) < 1:
            raise ValueError("a request needs a prompt, and at least one answer of one token")
        capacity = self._capacity
        is_too_long = pages_of_an_answer(request) > capacity.row_pages
        made = dataclasses.replace(request, answers=request.answers - skipped)
        if is_too_long or fewest_pages(made) > capacity.pages:
            raise ValueError(f"{request.cached_tokens} tokens do not fit {capacity}")
        number = self._requests if number is None else number
        answers = [Answer(request, number, own) for own in range(skipped, request.answers)]
        ahead = itertools.takewhile(lambda x: x.is_urgent or x.pages is not None, self._waiting)
        place = len(list(ahead)) if is_urgent else len(self._waiting)
        self._waiting.insert(place, _Waiting(request, collections.deque(answers), is_urgent))
        self._requests = number + 1
        return answers

    def advance(self, steps: int = programs.MAX_STEPS) -> list[Answer]:
        """Starts the waiting answers that fit, and decodes up to `steps` tokens in each row.

        It returns the answers that grew, including those that have just ended.

        Raises:
          Overflow: if the model's logits are not finite.
        """
        self._start_waiting()
        if not self._running:
            return []
        size = self._capacity.rows_for(len(self._running))
        self._move_rows_below(size)
        drawn, self._cache = self._call(
            programs.decode,
            size,
            self._decoder,
            self._drawing.sampler,
            self._drawing.stop_tokens,
            self._weights,
            self._cache,
            self._rows(size),
            np.int32(min(steps, programs.MAX_STEPS)),
            np.int32(self._fewest_rows(size)),
        )
        return self._record(jax.device_get(drawn))

    def cut(self, answer: Answer, length: int, reason: FinishReason) -> None:
        """Ends an answer, and keeps only its first `length` tokens. It may still be waiting."""
        is_waiting = not (answer.tokens or answer.finish_reason)
        answer.cut(length, reason)
        for row in [row for row, own in self._running.items() if own.answer is answer]:
            self._release(row)
        if not is_waiting:
            return
        for waiting in [own for own in self._waiting if answer in own.answers]:
            waiting.answers.remove(answer)
            if not waiting.answers:
                self._waiting.remove(waiting)
                self._pages.release(waiting.pages or [])

    def _start_waiting(self) -> None:
        """Gives rows to the waiting answers, in order, and prefills their prompts together."""
        free = [row for row in range(self._capacity.rows) if row not in self._running]
        pieces, forks = list[chunks.Piece](), list[Fork]()
        while free and self._waiting:
            waiting = self._waiting[0]
            if waiting.pages is None:
                forks += self._start_request(waiting, free, pieces)
            else:  # It forks at once, as the next prompt may be prefilled into the spare row.
                count = self._answers_that_fit(waiting, len(free), self._pages.available)
                spare_row = self._capacity.spare_row
                self._fork([self._start(waiting, spare_row, free.pop(0)) for _ in range(count)])
            if waiting.answers:
                break
            self._waiting.popleft()
        self._prefill(pieces)
        self._fork(forks)
        self.counts.peak_rows = max(self.counts.peak_rows, len(self._running))
        self.counts.peak_pages = max(self.counts.peak_pages, self._pages.held)

    def _start_request(
        self, waiting: _Waiting, free: list[int], pieces: list[chunks.Piece]
    ) -> list[Fork]:
        """Starts any answers that fit, in `free` rows, and adds their prompt to `pieces`.

        Returns:
          What to copy once the prompt is prefilled.
        """
        tokens = waiting.request.prompt[:-1]
        start, found, kept = self._cached_start(tokens)
        new = -(-len(tokens) // PAGE) - len(found)
        left = self._pages.available - self._pages.unheld(found) - new
        if not (count := self._answers_that_fit(waiting, len(free), left)):
            return []
        waiting.pages = self._pages.share(found) + self._pages.allocate(new)
        if self._shares_prefixes:
            self._pages.publish(tokens, waiting.pages)
        row = free[count - 1] if count == len(waiting.answers) else self._capacity.spare_row
        if kept:
            pages = (kept.page, waiting.pages[len(found)]) if start % PAGE else (SCRAP, SCRAP)
            self._fork([Fork(kept.row, row, *pages)])
            # Requests that continue the same answer wait side by side.
            following = self._waiting[1].request.prompt if len(self._waiting) > 1 else ()
            self._kept.forget(kept, unless_it_starts=following)
        pieces.append(chunks.Piece(tokens, start, len(tokens), row, waiting.pages))
        return [self._start(waiting, row, free.pop(0)) for _ in range(count)]

    def _cached_start(self, tokens: Sequence[int]) -> tuple[int, list[int], Place | None]:
        """Returns how many of the tokens need no prefill, their full pages, and any kept state."""
        if self._shares_prefixes:
            found = self._pages.find(tokens)
            return len(found) * PAGE, found, None
        place, length = self._kept.find(tokens) or (None, 0)
        found = self._pages.find(tokens[:length])
        return (length, found, place) if len(found) == length // PAGE else (0, [], None)

    def _answers_that_fit(self, waiting: _Waiting, rows: int, pages: int) -> int:
        """Returns how many of the answers can start with so many free rows and pages."""
        full, rest = divmod(len(waiting.request.prompt) - 1, PAGE)
        each, count = pages_of_an_answer(waiting.request) - full, len(waiting.answers)
        if count <= rows and count * each - bool(rest) <= pages:  # The last takes the partial page.
            return count
        return max(0, min(count - 1, rows, pages // each))

    def _start(self, waiting: _Waiting, source: int, row: int) -> Fork:
        """Gives the next answer a row and its pages. Returns what to copy from the prompt's row."""
        answer, prompt_pages = waiting.answers.popleft(), waiting.pages or []
        full, rest = divmod(len(waiting.request.prompt) - 1, PAGE)
        is_last = not waiting.answers  # It takes the prompt's own pages, and so copies none.
        pages = prompt_pages if is_last else self._pages.share(prompt_pages[:full])
        pages = pages + self._pages.allocate(pages_of_an_answer(waiting.request) - len(pages))
        self._running[row] = Running(answer, pages, self._drawing.key_of(answer))
        if is_last or not rest:
            return Fork(source, row)
        return Fork(source, row, prompt_pages[full], pages[full])

    def _move_rows_below(self, size: int) -> None:
        free = [row for row in range(size) if row not in self._running]
        moves = list(zip(sorted(row for row in self._running if row >= size), free, strict=False))
        for source, target in moves:
            self._running[target] = self._running.pop(source)
        self._fork([Fork(source, target) for source, target in moves])

    def _prefill(self, pieces: Sequence[chunks.Piece]) -> None:
        for chunk in chunks.pack(pieces, self._capacity):
            arguments = self._decoder, self._weights, self._cache, chunk
            self._cache = self._call(programs.prefill, len(chunk.tokens), *arguments)
        self.counts.prefilled_tokens += sum(piece.end - piece.start for piece in pieces)

    def _fork(self, forks: Sequence[Fork]) -> None:
        has_states = not self._shares_prefixes
        needed = [
            fork
            for fork in forks
            if fork.source_page != SCRAP or (has_states and fork.source_row != fork.target_row)
        ]
        if needed:
            padding = needed[-1:] * (self._capacity.rows - len(needed))  # The same copy again.
            table = np.array(needed + padding, np.int32).T
            self._cache = self._call(programs.fork, table.size, self._decoder, self._cache, table)

    def _call(self, program: Any, size: int, *arguments: Any) -> Any:
        """Runs a program. Its first call at each size is compiled apart, to count that time."""
        if (program, size) not in self._compiled:
            jax.block_until_ready(self._cache)
            started = time.perf_counter()
            program.lower(*arguments).compile()
            self.counts.compile_seconds += time.perf_counter() - started
            self._compiled.add((program, size))
        return program(*arguments)

    def _rows(self, size: int) -> programs.Rows:
        tokens, positions, remaining = np.zeros((3, size), np.int32)
        keys = np.zeros(size, np.uint32)
        pages = np.zeros((size, self._capacity.row_pages), np.int32)
        for row, own in self._running.items():
            request, drawn = own.answer.request, own.answer.tokens
            tokens[row] = (drawn or request.prompt)[-1]
            positions[row] = len(request.prompt) + len(drawn) - 1
            remaining[row] = request.max_new_tokens - len(drawn)
            keys[row], pages[row, : len(own.pages)] = own.key, own.pages
        return programs.Rows(tokens, positions, remaining, keys, pages)

    def _fewest_rows(self, size: int) -> int:
        """Returns the number of active rows below which the decoding loop returns to the host.

        It returns as soon as a waiting answer could have a row, or a smaller batch would do.
        """
        if self._waiting:
            return len(self._running)
        return next(rows for rows in range(1, size + 1) if self._capacity.rows_for(rows) == size)

    def _record(self, drawn: programs.Drawn) -> list[Answer]:
        grown = []
        for row, own in sorted(self._running.items()):
            answer, count = own.answer, drawn.counts[row]
            if np.isnan(drawn.logprobs[row, :count]).any():
                raise Overflow("the logits")
            answer.tokens += drawn.tokens[row, :count].tolist()
            answer.logprobs += drawn.logprobs[row, :count].tolist()
            if answer.tokens[-1] in self._drawing.stop_tokens:
                answer.finish_reason = "stop_token"
            elif len(answer.tokens) == answer.request.max_new_tokens:
                answer.finish_reason = "length"
            if answer.finish_reason:
                self._keep_state(row)
                self._release(row)
            grown.append(answer)
        self.counts.drawn_tokens += int(drawn.counts.sum())
        self.counts.steps += int(drawn.counts.max())
        return grown

    def _keep_state(self, row: int) -> None:
        own = self._running[row]
        is_continued = own.answer.request.is_continued_after(own.answer.tokens[-1])
        if is_continued and (place := self._kept.keep(own.cached_tokens)):
            full, rest = divmod(len(own.cached_tokens), PAGE)
            pages = (own.pages[full], place.page) if rest else (SCRAP, SCRAP)
            self._fork([Fork(row, place.row, *pages)])

    def _release(self, row: int) -> None:
        own = self._running.pop(row)
        self._pages.publish(own.cached_tokens, own.pages)
        self._pages.release(own.pages)
