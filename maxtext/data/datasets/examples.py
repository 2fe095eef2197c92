"""Fine-tuning examples: from a file's records to weighted forests in the token cache."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from maxtext.data import trees
from maxtext.data.cache.part import Part
from maxtext.data.cache.recipe import Encoded, Recipe
from maxtext.data.conversations import layouts
from maxtext.data.conversations.chat import Chat
from maxtext.data.conversations.conversation import Conversation
from maxtext.data.datasets import example_index, notes, token_rows
from maxtext.data.datasets.record import Record, read_records
from maxtext.data.readers.stream import Stream
from maxtext.data.text import parallel_traces
from maxtext.data.text.tokenizers import CORES
from maxtext.data.trees import Forest, TokenPath

FORMAT_VERSION = 2
# The labels, in a cache's counts, of the examples that are lost in whole or in part.
TOO_LONG, CUT = "too long, and skipped", "too long, and cut"
UNTRAINED = "with nothing to learn, and skipped"
LOSSES = TOO_LONG, CUT, UNTRAINED
TRAINED_TOKENS, CUT_TOKENS = "tokens trained on", "tokens cut"
FIELDS = 4  # An example of n tokens is stored as a document of 4n numbers.


def to_document(item: Forest) -> np.ndarray:
    """Returns a forest of n tokens as the token cache stores it: int32 [4 * n]."""
    fields = item.tokens, item.parents + 1, item.mask, item.weights.view(np.int32)
    return np.concatenate(fields, dtype=np.int32)


def from_document(document: np.ndarray) -> Forest:
    """Returns the forest that `to_document` stored as [4 * n]."""
    tokens, parents, mask, weights = document.astype(np.int32).reshape(FIELDS, -1)
    return Forest(tokens, parents - 1, mask, weights.view(np.float32))


@dataclasses.dataclass(frozen=True)
class ExampleConfig:
    """How records become examples. Its fields, in this order, are part of the cache's name."""

    columns: Sequence[str]
    length: int
    truncate: bool  # Whether an example that is too long is cut, and not skipped.
    vocab_size: int
    window: int  # The model's. It changes no example, but stored caches have it in their names.
    completion_only: bool
    parallel_threads: bool
    train_on_joined_threads: bool
    positions: int = 0  # The model's learned ones, if a row is longer. If 0, it is not in the name.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleRecipe(Recipe):
    """A recipe for a token cache whose documents are fine-tuning examples."""

    config: ExampleConfig
    has_use_for_index = True

    @property
    def content(self) -> str:
        """What the cache holds, in a few words."""
        return f"{super().content.replace('documents', 'examples')} up to {self.config.length}"

    def for_length(self, length: int) -> "ExampleRecipe":
        """Returns the same recipe for rows of another length."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, length=length))

    def inputs(self) -> list[Any]:
        """Returns what the content depends on, which includes the config and the chat template."""
        template = self.tokenizer and self.tokenizer.template_fingerprint
        config = dataclasses.astuple(self.config)[: None if self.config.positions else -1]
        return [*super().inputs(), FORMAT_VERSION, config, template]

    def read(self, stream: Stream) -> Iterator[Record]:
        """Yields the records of one file, each with its place in that file."""
        columns = [names[0] for names in layouts.candidates(self.config.columns)]
        return read_records(stream, self.reading, columns)

    def encode(self, items: Sequence[Record], counts: collections.Counter) -> Encoded:
        """Returns the stored form of each usable record, and counts what is skipped or changed."""
        kept, entries, length = [], [], self.config.length
        with ThreadPoolExecutor(CORES) as workers:
            results = list(workers.map(self._checked_forest, items))
        for record, (item, entry, noted) in zip(items, results, strict=True):
            entries.append(entry)
            notes.add(counts, noted, record.place)
            if (excess := len(item.tokens) - length) > 0 and not self.config.truncate:
                counts[TOO_LONG] += 1
                continue
            if not (item := item.cut(length)).weights.any():
                counts[UNTRAINED] += 1
                continue
            counts[TRAINED_TOKENS] += (targets := int(np.count_nonzero(item.weights)))
            entries[-1] = entry._replace(kept_length=len(item.tokens), kept_targets=targets)
            if excess > 0:
                counts.update({CUT: 1, CUT_TOKENS: excess})
            kept.append(to_document(item))
        return Encoded(kept, [number for entry in entries for number in entry])

    def index_of(self, items: Sequence[Any], stored: Part) -> None:
        """Returns None: the index has the lengths of examples before they were cut."""

    def is_text(self, item: Record) -> bool:
        """Returns whether a record is valid, and is not token ids."""
        try:
            row = layouts.Row(item.fields)
            columns = layouts.choose(row, self.config.columns, self._is_usable_text)
            content = layouts.read(row, columns, True, collections.Counter())
        except (ValueError, RecursionError):  # `encode` says what is wrong with it.
            return False
        return not isinstance(content, layouts.TokenIds)

    @functools.cached_property
    def _chat(self) -> Chat:
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer: set tokenizer_type and tokenizer_path")
        return Chat(self.tokenizer, self.config.completion_only)

    def _checked_forest(
        self, record: Record
    ) -> tuple[Forest, example_index.Entry, collections.Counter]:
        """Returns a record's forest, entry and notes, or raises a UserError that names it."""
        noted = collections.Counter[str]()
        with record.naming_errors():
            item, entry = self._forest(layouts.Row(record.fields), noted)
            if (greatest := item.tokens.max(initial=0)) >= self.config.vocab_size:
                raise ValueError(f"token {greatest} is outside vocab_size={self.config.vocab_size}")
            self._require_positions(item)
            return item, entry, noted

    def _require_positions(self, item: Forest) -> None:
        c = self.config
        if not c.positions or (len(item.tokens) > c.length and not c.truncate):
            return
        if (depth := item.cut(c.length).depths.max(initial=0) + 1) > c.positions:
            raise ValueError(
                f"it is {depth} deep, over the model's trainable_position_size; set "
                f"max_target_length={c.positions}, and such examples are skipped or cut"
            )

    def _forest(
        self, row: layouts.Row, noted: collections.Counter
    ) -> tuple[Forest, example_index.Entry]:
        c = self.config
        columns = layouts.choose(row, c.columns, self._is_usable_text)
        content = layouts.read(row, columns, columns == list(c.columns), noted)
        if isinstance(content, layouts.TokenIds):
            item = token_rows.read(row, content, c.completion_only)
        else:
            paths = self._paths(content, noted)
            if c.parallel_threads:
                tags, joined = self._chat.tokenizer.added, c.train_on_joined_threads
                paths = (new for old in paths for new in parallel_traces.branch(old, tags, joined))
            item = trees.merge(paths)
        layouts.note_unread_columns(row, content, noted)
        return item, example_index.entry(row, columns, content, item)

    def _paths(
        self, content: Conversation | layouts.TextPair | str, noted: collections.Counter
    ) -> Iterable[TokenPath]:
        if isinstance(content, str):
            return self._chat.from_text(content, noted)
        if isinstance(content, layouts.TextPair):
            return self._chat.from_pair(content, noted)
        return self._chat.from_conversation(content, noted) if content.messages else []

    def _is_usable_text(self, text: str) -> bool:
        if self.tokenizer is None:
            return False
        return not self.config.completion_only or bool(self._chat.assistant_turns(text))
