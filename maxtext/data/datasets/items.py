"""The recipe and the data set that preference pairs and RL's prompts share.

Each row of the data set is one item: a pair, or a prompt. Unlike fine-tuning examples, items are
not packed in advance; the loader packs those of each step together.
"""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from maxtext.data import trees
from maxtext.data.batch import Batch
from maxtext.data.cache.part import Part
from maxtext.data.cache.recipe import Encoded, Recipe
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.conversations.chat import Chat
from maxtext.data.datasets import notes
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.record import Record, read_records
from maxtext.data.datasets.split import Side
from maxtext.data.readers.stream import Stream
from maxtext.data.text.tokenizers import CORES

_LENGTHS_AT_A_TIME = 2**18


class Stored(NamedTuple):
    """An item as the token cache keeps it, and the hash that puts it on a side of a split."""

    document: np.ndarray
    hash: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemRecipe(Recipe, abc.ABC):
    """A recipe for a token cache with a document for each record that can be used."""

    columns: Sequence[str]
    vocab_size: int

    @abc.abstractmethod
    def store(self, record: Record, noted: collections.Counter) -> Stored | None:
        """Returns a record's item; or None, after a note that says why it is skipped.

        Raises:
          ValueError: if the record is at fault.
        """

    def header_names(self) -> Sequence[str]:
        """Returns the columns by any of which a table's header is known."""
        return self.columns

    def inputs(self) -> list[Any]:
        template = self.tokenizer and self.tokenizer.template_fingerprint
        return [*super().inputs(), list(self.columns), self.vocab_size, template]

    def read(self, stream: Stream) -> Iterator[Record]:
        return read_records(stream, self.reading, self.header_names())

    def encode(self, items: Sequence[Record], counts: collections.Counter) -> Encoded:
        with ThreadPoolExecutor(self.threads) as workers:
            results = list(workers.map(self._checked, items))
        for record, (_, noted) in zip(items, results, strict=True):
            notes.add(counts, noted, record.place)
        kept = [stored for stored, _ in results if stored]
        return Encoded([own.document for own in kept], [own.hash for own in kept])

    def index_of(self, items: Sequence[Any], stored: Part) -> None:
        """Returns None: only tokenising tells which records are kept."""

    @property
    def threads(self) -> int:
        """How many records are worked on at once."""
        return CORES

    @functools.cached_property
    def chat(self) -> Chat:
        """The tokenizer with its chat template. Raises ValueError if there is no tokenizer."""
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer: set tokenizer_type and tokenizer_path")
        return Chat(self.tokenizer, completion_only=False)

    def checked_ids(self, column: str, ids: Any) -> np.ndarray:
        """Returns a list of token ids as an array, or raises ValueError to say what is wrong."""
        tokens = trees.checked_forest(ids, None, column=column).tokens if ids else np.zeros(0)
        if (greatest := tokens.max(initial=0)) >= self.vocab_size:
            raise ValueError(f"token {greatest} is outside vocab_size={self.vocab_size}")
        return tokens.astype(np.int32)

    def _checked(self, record: Record) -> tuple[Stored | None, collections.Counter]:
        noted = collections.Counter[str]()
        with record.naming_errors():
            return self.store(record, noted), noted


class Items:
    """A data set with one item in each row. Each epoch has its own order.

    With a `side`, which needs the cache's `index`, it has only the items on that side.

    Attributes:
      name: what an item is called.
      items: the number of them.
    """

    def __init__(
        self,
        name: str,
        decode: Callable[[np.ndarray, int], Any],
        cache: TokenCache,
        layout: RowLayout,
        epochs: int,
        index: TokenCache | None = None,
        side: Side | None = None,
    ) -> None:
        """`decode` makes an item of a document and its number. An item has a `tree`."""
        self.name, self.cache, self.layout, self.index, self.side = name, cache, layout, index, side
        self.counts, self.notes = notes.separate(cache.counts)
        sizes = np.concatenate([*cache.all_lengths(_LENGTHS_AT_A_TIME)], dtype=np.int64)
        self._decode, self._starts = decode, np.concatenate([[0], np.cumsum(sizes)])
        self.members = np.arange(len(sizes))  # The numbers of its documents in the cache.
        if side and index:
            hashes = np.concatenate([*index.tokens_by_part()], dtype="<u4")
            self._hash_sum = int(hashes.sum(dtype=np.uint64))
            self.members = self.members[side.holds(hashes)]
        self.items = len(self.members)
        self.count: float = self.items * epochs

    def describe(self) -> str:
        """Returns its size, for the log."""
        return f"{self.items:,} {self.name}{'s' * (self.items != 1)}"

    def identity(self) -> dict[str, Any]:
        """Returns what the rows depend on: the items, their order and any split."""
        whole = {f"{self.name}s": self.cache.documents, "tokens": self.cache.digest}
        whole["data_shuffle_seed"] = self.layout.shuffle_seed
        return self.side.identity(whole, self._hash_sum) if self.side else whole

    def row(self, index: int) -> list[Any]:
        """Returns the one item of a row."""
        return [self.item(int(self.members[self.layout.shuffled(index, self.items)[1]]))]

    def item(self, number: int) -> Any:
        """Returns the item of one of the cache's documents, on either side."""
        start, stop = self._starts[number : number + 2].tolist()
        return self._decode(self.cache.read_tokens(start, stop).astype(np.int32), number)

    @staticmethod
    def pack(rows: Sequence[Any], length: int, /) -> Batch:
        """Returns a batch of the items' trees, as they are before any answer is drawn."""
        return trees.pack_forests([[item.tree for item in row] for row in rows], length)
