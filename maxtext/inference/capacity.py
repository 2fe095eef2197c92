"""The sizes of an engine: how many answers it decodes at once, and how large its cache is.

These sizes are the shapes of its compiled programs. They are rounded up, so that similar sets of
requests can use the same programs.
"""

import collections
import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import jax

from maxtext.inference.decoder import PAGE
from maxtext.inference.pages import full_pages
from maxtext.inference.requests import Request

_THREADS = 16  # Rows for the threads of one answer. Further threads wait for a free row.
_SMALLEST_TABLE = 8  # The least length of a page table, so short requests share programs.


class Buckets(NamedTuple):
    """The batch sizes and prefill lengths for which programs are compiled.

    `rows` are the sizes of the decoding steps that are used when fewer answers are running than the
    engine holds. `chunks` are the numbers of tokens that one call can prefill.
    """

    rows: tuple[int, ...]
    chunks: tuple[int, ...]


# A CPU's time grows with every row and token. An accelerator's hardly does, and it compiles slowly.
ON_A_CPU = Buckets(rows=(1, 4, 8, 16, 32, 64), chunks=(32, 64, 128, 256, 512))
ON_ACCELERATORS = Buckets(rows=(8, 32, 128), chunks=(256, 1024, 4096))


def default_buckets() -> Buckets:
    """Returns the sizes to compile on this machine's kind of device."""
    return ON_A_CPU if jax.default_backend() == "cpu" else ON_ACCELERATORS


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The sizes of an engine. Engines of one capacity and model share their compiled programs.

    Attributes:
      rows: the answers that are decoded at once.
      pages: the pages of the cache, including the scrap page that padding is written to.
      row_pages: the length of a row's page table.
      buckets: the sizes that are compiled.
      kept_states: extra rows, each with an extra page, for the states that `kept_states.py` saves.
    """

    rows: int
    pages: int
    row_pages: int
    buckets: Buckets = ON_A_CPU
    kept_states: int = 0

    @classmethod
    def for_requests(
        cls, requests: Sequence[Request], rows: int, shares_prefixes: bool = True
    ) -> "Capacity":
        """Returns a capacity with which any `rows` of these requests' answers run together."""
        rows = min(rows, _power_of_two(sum(request.answers for request in requests)))
        row_pages = max(_SMALLEST_TABLE, _power_of_two(max(map(pages_of_an_answer, requests))))
        shared = _shared_prefixes(requests) if shares_prefixes else [[] for _ in requests]
        none_shared = _most_pages(requests, rows, [[] for _ in requests])
        pages = min(none_shared, _most_pages(requests, rows, shared))
        pages += -pages % max(_SMALLEST_TABLE, row_pages // 4)
        return cls(rows, 1 + pages, row_pages, default_buckets())

    def with_threads(self, rows: int, shares_prefixes: bool = True) -> "Capacity":
        """Returns a capacity with room for the threads of these answers, in up to `rows` rows.

        The threads of an answer (see `threads.py`) share its limit of tokens, so each needs extra
        pages only for its partly filled ones. If a layer keeps a state for each row, sharing pages
        is not enough, and threads start from kept states. An answer needs two of those: one where
        it forks, and one at the end of its first thread.
        """
        rows = min(rows, _THREADS * self.rows)
        kept = 0 if shares_prefixes else max(rows, 2 * self.rows)
        return dataclasses.replace(self, rows=rows, pages=self.pages + 3 * rows, kept_states=kept)

    def with_rows(self, rows: int) -> "Capacity":
        """Returns the capacity for fewer answers at once."""
        return dataclasses.replace(self, rows=rows, kept_states=min(2 * rows, self.kept_states))

    @property
    def cache_size(self) -> tuple[int, int]:
        """All of the cache's pages and rows."""
        return self.pages + self.kept_states, self.spare_row + 1 + self.kept_states

    @property
    def spare_row(self) -> int:
        """The row after those that are decoded. It holds a prompt that waits to fork."""
        return self.rows

    def rows_for(self, active: int) -> int:
        """Returns the rows of the step that decodes so many answers."""
        return min([self.rows, *(size for size in self.buckets.rows if size >= active)])

    def chunks_for(self, tokens: int) -> list[int]:
        """Returns the lengths of the chunks that prefill so many tokens. The last is padded."""
        sizes = self.buckets.chunks
        whole, rest = divmod(tokens, sizes[-1])
        endings = [[size] for size in sizes] + [[a, b] for a in sizes for b in sizes if b < a]
        fitting = (ending for ending in endings if sum(ending[:-1]) < rest <= sum(ending))
        # Another chunk reads the weights again, and may be another program to compile.
        cheapest = min(fitting, key=lambda own: sum(own) + sizes[0] * len(own), default=[])
        return [sizes[-1]] * whole + cheapest


def pages_of_an_answer(request: Request) -> int:
    """Returns the pages that one answer takes at its longest, with its prompt's."""
    return -(-request.cached_tokens // PAGE)


def fewest_pages(request: Request) -> int:
    """Returns the `Capacity.pages` with which a request can run, one answer after another."""
    return 1 + pages_of_an_answer(request) + (request.answers > 1)


def _most_pages(requests: Sequence[Request], rows: int, shared: Sequence[Sequence[int]]) -> int:
    """Returns an upper bound on the pages of any `rows` answers, and of a prompt waiting to fork.

    `shared` has a hash for each of the first pages of each request. Pages with equal hashes are the
    same page, which is counted once.
    """
    prompts, answers = [], []
    for request, names in zip(requests, shared, strict=True):
        full = (len(request.prompt) - 1) // PAGE
        prompts.append(full - len(names))
        answers += [pages_of_an_answer(request) - full] * min(rows, request.answers)
    waiting = any(request.answers > 1 for request in requests)
    own = sum(heapq.nlargest(rows + waiting, prompts)) + sum(heapq.nlargest(rows, answers))
    return len(set().union(*shared)) + own + waiting


def _shared_prefixes(requests: Sequence[Request]) -> list[list[int]]:
    """Returns, for each prompt, a hash of each prefix of whole pages that another has too."""
    chains = []
    for request in requests:
        chain = [0]
        for tokens in full_pages(request.prompt[:-1], PAGE):
            chain.append(hash((chain[-1], tokens)))
        chains.append(chain[1:])
    counts = collections.Counter(name for chain in chains for name in chain)
    return [[name for name in chain if counts[name] > 1] for chain in chains]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
