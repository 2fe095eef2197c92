"""Data whose records are taken one at a time, and never packed ahead: pairs, and RL's prompts."""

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
from maxtext.data.conversations import cells, layouts
from maxtext.data.conversations.chat import Chat
from maxtext.data.datasets import notes
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.split import Side
from maxtext.data.readers import records
from maxtext.data.readers.stream import Stream
from maxtext.data.text.tokenizers import CORES
from maxtext.errors import UserError

_LENGTHS_AT_A_TIME = 2**18


@dataclasses.dataclass(frozen=True)
class Record:
    """A record's columns, and where it is: its file, and its line or row there.

    Attributes:
      has_only_text: its file is a CSV or the like, which must spell a list as text.
    """

    path: str
    unit: str
    number: int
    fields: Any
    has_only_text: bool = False

    def row(self, columns: Sequence[str], noted: collections.Counter) -> layouts.Row:
        """Returns its columns. If these all spell token ids, and could not hold them, they do."""
        row = layouts.Row(self.fields)
        if not self.has_only_text:
            return row
        spelled = {name: cells.decoded(row.peek(name)) for name in columns if row.peek(name)}
        if not (spelled and all(layouts.is_ids(x) or x == [] for x in spelled.values())):
            return row
        noted["rows whose cells spell lists of numbers, which are read as token ids"] += 1
        return layouts.Row(self.fields | spelled)

    @property
    def place(self) -> str:
        """The file and the line, for messages."""
        return f"{self.path}, {self.unit} {self.number}"

    def __len__(self) -> int:
        return len(str(self.fields))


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
        for number, fields in records.read(stream, self.reading, self.header_names()):
            yield Record(stream.path, stream.unit, number, fields, stream.suffix in ("csv", "tsv"))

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
        try:
            return self.store(record, noted), noted
        except ValueError as error:
            raise UserError(f"{record.place}: {error}") from None
        except RecursionError:
            raise UserError(f"{record.place}: it is nested too deeply") from None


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
