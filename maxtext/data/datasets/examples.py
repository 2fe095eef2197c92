"""Fine-tuning examples: from a file's records to weighted forests in the token cache."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from maxtext.data import trees
from maxtext.data.cache import prepare
from maxtext.data.readers import records
from maxtext.data.readers.stream import Stream, find_column
from maxtext.data.text import chat, parallel_traces
from maxtext.data.text.tokenizers import CORES
from maxtext.data.trees import Forest
from maxtext.errors import UserError, shorten

FORMAT_VERSION = 1
# The labels, in a cache's counts, of the examples that are lost in whole or in part.
_TOO_LONG, _CUT = "too long, and skipped", "too long, and cut"
_UNTRAINED = "with nothing to learn, and skipped"
LOSSES = _TOO_LONG, _CUT, _UNTRAINED
FIELDS = 4  # An example of n tokens is stored as a document of 4n numbers.
# Unless other columns are named, a row may have any of these.
_USUAL_COLUMNS = [["messages"], ["prompt", "completion"], ["tokens"], ["conversations"], ["text"]]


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
    window: int  # The model's sliding window, or 0.
    completion_only: bool
    parallel_threads: bool
    train_on_joined_threads: bool


@dataclasses.dataclass(frozen=True)
class _Record:
    place: str  # The file and the line or record, for messages.
    fields: Any

    def __len__(self) -> int:
        return len(str(self.fields))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleRecipe(prepare.Recipe):
    """A recipe for a token cache whose documents are fine-tuning examples."""

    config: ExampleConfig

    def inputs(self) -> list[Any]:
        """Returns what the content depends on, which includes the config and the chat template."""
        template = self.tokenizer and self.tokenizer.template_fingerprint
        return [*super().inputs(), FORMAT_VERSION, dataclasses.astuple(self.config), template]

    def read(self, stream: Stream) -> Iterator[_Record]:
        """Yields the records of one file, each with its place in that file."""
        for place, fields in records.read(stream, self.reading, self.config.columns):
            yield _Record(f"{stream.path}, {stream.unit} {place}", fields)

    def encode(self, items: Sequence[_Record], counts: collections.Counter) -> list[np.ndarray]:
        """Returns the stored form of each usable record, and counts those skipped or cut."""
        kept, length = [], self.config.length
        with ThreadPoolExecutor(CORES) as workers:
            forests = list(workers.map(self._checked_forest, items))
        for item in forests:
            if (excess := len(item.tokens) - length) > 0 and not self.config.truncate:
                counts[_TOO_LONG] += 1
                continue
            if not (item := item.cut(length)).weights.any():
                counts[_UNTRAINED] += 1
                continue
            counts["tokens trained on"] += int(np.count_nonzero(item.weights))
            if excess > 0:
                counts.update({_CUT: 1, "tokens cut": excess})
            kept.append(to_document(item))
        return kept

    @functools.cached_property
    def _chat(self) -> chat.Chat:
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer: set tokenizer_type and tokenizer_path")
        return chat.Chat(self.tokenizer, self.config.completion_only)

    def _checked_forest(self, record: _Record) -> Forest:
        """Returns a record's forest, or raises a UserError that names the record."""
        try:
            item = self._forest(record.fields)
            if (greatest := item.tokens.max(initial=0)) >= self.config.vocab_size:
                raise ValueError(f"token {greatest} is outside vocab_size={self.config.vocab_size}")
            return item.within_window(self.config.window)
        except ValueError as error:
            raise UserError(f"{record.place}: {error}") from None

    def _forest(self, fields: Any) -> Forest:
        c, values = self.config, self._values(fields)
        (first, *_), tools = values, _parsed(fields.get("tools"))
        if len(values) == 1 and isinstance(first, list) and first and isinstance(first[0], int):
            return trees.checked_forest(first, fields.get("parents"), fields.get("weights"))
        try:
            json.dumps(values, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise ValueError("this is not valid text; save the file as UTF-8") from None
        if len(values) == 2:
            paths = self._chat.from_pair(first, values[1], tools)
        elif not first:
            paths = []
        elif isinstance(first := _parsed(first), str):
            paths = self._chat.from_text(first)
        else:
            paths = self._chat.from_messages(chat.as_messages(first), tools)
        if c.parallel_threads:
            tags, joined = self._chat.tokenizer.added, c.train_on_joined_threads
            paths = [new for path in paths for new in parallel_traces.branch(path, tags, joined)]
        return trees.merge(paths)

    def _values(self, fields: Any) -> list[Any]:
        """Returns the values of the wanted columns, or else of the first usual ones present."""
        if not isinstance(fields, Mapping):
            raise ValueError(f"expected an object, not {shorten(fields)}")
        wanted = list(self.config.columns)
        choices = _USUAL_COLUMNS if wanted in (["messages"], ["text"]) else []
        found = [
            [find_column(name, list(fields)) for name in names] for names in [wanted, *choices]
        ]
        present = [[fields[name] for name in names] for names in found if None not in names]
        if not present:
            raise ValueError(
                f"there is no column {' and '.join(map(repr, wanted))}, only "
                f"{shorten(list(fields), 300)}; name the right ones in train_data_columns"
            )
        return next((values for values in present if None not in values), [None])


def _parsed(value: Any) -> Any:
    """Returns the value, decoded if it is a JSON list of objects.

    Messages and tools are often stored as JSON in a column of text.
    """
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith("[{") else value
    except (ValueError, RecursionError):
        return value
