"""Describes a token cache: which files it is made from, and how their records become token ids.

A `Recipe` writes nothing; `prepare.py` does. Fine-tuning examples, preference pairs and RL's
prompts each have a subclass, so all kinds of data share one cache format and one way to prepare it.
"""

import collections
import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence, Sized
from typing import Any, ClassVar, NamedTuple

import numpy as np

from maxtext.data.cache import index
from maxtext.data.cache.part import Part
from maxtext.data.readers import documents
from maxtext.data.readers.documents import Reading
from maxtext.data.readers.stream import Stream, open_stream
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.io import storage

UNIT_BYTES = 2**26  # A unit of files is closed once it has this size.
_ITEM_OVERHEAD = 64  # Added to each item's size, to bound the memory of many tiny ones.
_END_BYTES = 2**14
# It is hashed into a cache's name, so raise it only if earlier caches must not be used. Version 2
# of the format only added checksums.
_CONTENT_VERSION = 1


class Encoded(NamedTuple):
    """What is stored of some items: documents of token ids, each [tokens], and their index."""

    documents: list[np.ndarray]
    numbers: list[int]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a token cache's content, and the way to compute that content."""

    files: Sequence[storage.File]
    reading: Reading
    tokenizer: Tokenizer | None
    max_documents: int = 0  # 0: all.
    has_use_for_index: ClassVar[bool] = False  # Whether it is read even without a split.

    @property
    def content(self) -> str:
        """What the cache holds, in a few words."""
        return f"the first {self.max_documents:,} documents" if self.max_documents else "documents"

    def folder(self, root: str) -> str:
        """Returns the cache's folder under `root`. Its name is a hash of `inputs`."""
        return f"{root}/{self._name}"

    @functools.cached_property
    def _name(self) -> str:
        return hashlib.sha256(json.dumps(self.inputs()).encode()).hexdigest()[:24]

    @functools.cached_property
    def end_checksums(self) -> list[int]:
        """For each local file, a checksum of its head and tail; 0 for a remote one."""
        return list(map(_head_and_tail_checksum, self.files))

    def inputs(self) -> list[Any]:
        """Returns what the content depends on, as JSON. Any change to it renames every cache."""
        return [
            _CONTENT_VERSION,
            [
                (file.path, file.size, file.version, ends)
                for file, ends in zip(self.files, self.end_checksums, strict=True)
            ],
            dataclasses.astuple(self.reading),
            self.tokenizer and self.tokenizer.cache_key,
            self.max_documents,
        ]

    def read(self, stream: Stream) -> Iterator[Sized | None]:
        """Yields the items of one file for `encode`, with None for an empty document."""
        return documents.read(stream, self.reading)

    def encode(self, items: Sequence[Any], counts: collections.Counter) -> Encoded:
        """Returns the token ids and the hash of each item that is long enough to hold a target.

        A subclass may add statistics for the log to `counts`.
        """
        kept = self.tokenised(items)
        return Encoded([ids for _, ids in kept], [index.content_hash(item) for item, _ in kept])

    def tokenised(self, items: Sequence[Any]) -> list[tuple[Any, np.ndarray]]:
        """Returns each document that is long enough to hold a target, with its token ids."""
        texts = [document for document in items if isinstance(document, str)]
        encoded = iter(self.tokenizer.encode(texts) if self.tokenizer and texts else [])
        pairs = ((item, next(encoded) if isinstance(item, str) else item) for item in items)
        return [(item, ids) for item, ids in pairs if ids is not None and len(ids) > 1]

    def index_of(self, items: Sequence[Any], stored: Part) -> list[int] | None:
        """Returns the index of a part that is already stored; None if that takes tokenising."""
        hashes = [index.content_hash(item) for item in items if item is not None]
        return hashes if len(hashes) == stored.documents else None

    def starts_with_text(self) -> bool:
        """Returns whether the first item of the files needs a tokenizer. It reads no further."""
        reading = dataclasses.replace(self.reading, accepts_text=True)
        for file in self.files:
            with open_stream(file) as stream:
                for item in dataclasses.replace(self, reading=reading).read(stream):
                    if item is not None:
                        return self.is_text(item)
        return False

    def is_text(self, item: Any) -> bool:
        """Returns whether an item from `read` needs a tokenizer."""
        return isinstance(item, str)

    def units(self) -> list[list[storage.File]]:
        """Returns the files in groups of about UNIT_BYTES, which hosts prepare independently."""
        return self.units_of(UNIT_BYTES)

    def units_of(self, least_bytes: int) -> list[list[storage.File]]:
        """Returns the files in groups, each of which is closed once it has this size."""
        units: list[list[storage.File]] = [[]]
        size = 0
        for file in self.files:
            if size >= least_bytes and not self.max_documents:  # That limit spans all files.
                units.append([])
                size = 0
            units[-1].append(file)
            size += file.size
        return units


def item_size(item: Sized | None) -> int:
    """Returns how much an item from `Recipe.read` counts toward the size of a part or a piece."""
    return _ITEM_OVERHEAD + (0 if item is None else len(item))


def _head_and_tail_checksum(file: storage.File) -> int:
    """Returns a checksum of both ends of a local file, and 0 for a remote one.

    The modification time is not enough: some tools give every file the same one.
    """
    if "://" in file.path:
        return 0
    head = storage.read(file.path, 0, _END_BYTES)
    return zlib.crc32(head + storage.read(file.path, max(0, file.size - _END_BYTES)))
