"""Writes the token cache, and writes a damaged part of it again.

The files are grouped into units and each unit's documents into parts, by sizes alone. So any
process that makes a part makes the same bytes, and writes them atomically: that is all it takes
to resume after a kill, to share the work among hosts, and to be safe beside another run.
"""

import collections
import dataclasses
import functools
import hashlib
import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from maxtext.data.cache import token_cache
from maxtext.data.cache.part import Part, describe, read_part, write_part
from maxtext.data.readers import documents
from maxtext.data.readers.documents import Reading
from maxtext.data.readers.stream import Stream, open_stream
from maxtext.data.text.tokenizers import CORES, Tokenizer
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.runtime.cluster import Place

UNIT_BYTES = 2**26  # A unit of files is closed once it has this size.
PART_SIZE = 2**24  # A part is closed once it has this many characters or token ids.
_DOCUMENT_COST = 64  # Added to each document's size, to bound the memory of many tiny ones.
_SECONDS_TO_ESTIMATE = 3
_END_BYTES = 2**14
# It is hashed into a cache's name, so raise it only if earlier caches must not be used. Version 2
# of the format only added checksums.
_CONTENT_VERSION = 1
T = TypeVar("T")
log = logging.getLogger(__name__)


class TooSlow(Exception):
    """Preparing the cache would take longer than allowed. `seconds` is the estimate."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a token cache's content, and the way to compute that content."""

    files: Sequence[storage.File]
    reading: Reading
    tokenizer: Tokenizer | None
    max_documents: int = 0  # 0: all.

    def folder(self, root: str) -> str:
        """Returns the cache's folder under `root`. Its name is a hash of `inputs`."""
        return f"{root}/{self._name}"

    @functools.cached_property
    def _name(self) -> str:
        return hashlib.sha256(json.dumps(self.inputs()).encode()).hexdigest()[:24]

    def inputs(self) -> list[Any]:
        """Returns what the content depends on, as JSON. Any change to it renames every cache."""
        return [
            _CONTENT_VERSION,
            [
                (file.path, file.size, file.version, _head_and_tail_checksum(file))
                for file in self.files
            ],
            dataclasses.astuple(self.reading),
            self.tokenizer and self.tokenizer.cache_key,
            self.max_documents,
        ]

    def read(self, stream: Stream) -> Iterator[Sized | None]:
        """Yields the items of one file for `encode`, with None for an empty document."""
        return documents.read(stream, self.reading)

    def encode(self, items: Sequence[Any], counts: collections.Counter) -> list[np.ndarray]:
        """Returns the token ids, [tokens], of each item that is long enough to hold a target.

        A subclass may add statistics for the log to `counts`.
        """
        texts = [document for document in items if isinstance(document, str)]
        encoded = iter(self.tokenizer.encode(texts) if self.tokenizer and texts else [])
        ids = (next(encoded) if isinstance(item, str) else item for item in items)
        return [tokens for tokens in ids if tokens is not None and len(tokens) > 1]

    def units(self) -> list[list[storage.File]]:
        """Returns the files in groups of about UNIT_BYTES, which hosts prepare independently."""
        units: list[list[storage.File]] = [[]]
        size = 0
        for file in self.files:
            if size >= UNIT_BYTES and not self.max_documents:  # That limit spans all files.
                units.append([])
                size = 0
            units[-1].append(file)
            size += file.size
        return units


def _head_and_tail_checksum(file: storage.File) -> int:
    """Returns a checksum of both ends of a local file, and 0 for a remote one.

    The modification time is not enough: some tools give every file the same one.
    """
    if "://" in file.path:
        return 0
    head = storage.read(file.path, 0, _END_BYTES)
    return zlib.crc32(head + storage.read(file.path, max(0, file.size - _END_BYTES)))


def prepare(
    recipe: Recipe,
    root: str,
    place: Place,
    on_progress: Callable[[float], None],
    timeout_seconds: float = float("inf"),
) -> token_cache.TokenCache:
    """Returns the recipe's token cache under `root`, and first writes whatever it lacks.

    `place` is this host's position among those that share the work, and `on_progress` gets the
    fraction that is done. Raises TooSlow if the work is estimated to take over `timeout_seconds`.
    """
    folder = recipe.folder(root)
    rebuild = functools.partial(_rebuild, recipe, folder, place)
    if token_cache.is_complete(folder):
        try:
            return token_cache.TokenCache(folder, rebuild)
        except token_cache.ManifestDamaged as damage:
            log.warning("%s; listing its parts again", damage)
    _Preparation(recipe, folder, place, on_progress, timeout_seconds).run()
    return token_cache.TokenCache(folder, rebuild)


def _rebuild(
    recipe: Recipe, folder: str, place: Place, damaged: Part, parts: Sequence[Part]
) -> None:
    """Writes a damaged part again. So that one pass will do, it also writes its unit's lost parts.

    Raises:
      UserError: if the source no longer gives the same tokens. Nothing is written over then.
    """
    level = logging.ERROR if place.index else logging.WARNING  # Other hosts log only errors.
    log.log(
        level,
        f"the token cache {folder} is damaged ({damaged.name}.tokens); making that part again",
    )
    unit = int(damaged.name.partition("-")[0])
    present = {os.path.basename(file.path) for file in storage.find(f"{folder}/{unit:05}-*.tokens")}
    wanted = {
        part.name: part
        for part in parts
        if part is damaged
        or (part.name.startswith(f"{unit:05}-") and f"{part.name}.tokens" not in present)
    }
    for index, (items, _) in enumerate(_read_parts(recipe, recipe.units()[unit])):
        if not (part := wanted.get(_part_name(unit, index))):
            continue
        counts = collections.Counter[str]()
        kept = [tokens for batch in _batches(items) for tokens in recipe.encode(batch, counts)]
        if not describe(part.name, kept, 0).has_content_of(part):
            break
        write_part(folder, wanted.pop(part.name), kept)
        if not wanted:
            return
    raise UserError("its source now gives other tokens")


def _part_name(unit: int, index: int) -> str:
    return f"{unit:05}-{index:05}"


def _batches(items: list[T]) -> list[list[T]]:
    """Returns batches large enough to keep all cores busy, and small enough to show progress."""
    count = max(1, min(len(items) // (16 * CORES), 16 // CORES))
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def _read_listing(path: str, unit: int) -> list[str]:
    """Returns the names of a unit's parts; none if their list is not written, or is damaged."""
    try:
        names = json.loads(storage.read(path))
        return names if names == [_part_name(unit, i) for i in range(len(names))] else []
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return []


def _read_parts(
    recipe: Recipe, files: Sequence[storage.File]
) -> Iterator[tuple[list[Sized | None], float]]:
    """Yields each part's documents, and the fraction of the unit that is read by its end."""
    total, limit = max(1, sum(file.size for file in files)), recipe.max_documents
    items: list[Sized | None] = []
    size = count = passed = 0
    for file in files:
        with open_stream(file) as stream:
            for document in recipe.read(stream):
                items.append(document)
                size += _DOCUMENT_COST + (0 if document is None else len(document))
                count += document is not None
                if limit and count == limit:
                    yield items, 1.0
                    return
                if size >= PART_SIZE:
                    by_bytes = (passed + stream.done * file.size) / total
                    yield items, max(by_bytes, count / limit if limit else 0)
                    items, size = [], 0
        passed += file.size
    yield items, 1.0


def _prefetch(items: Iterator[T]) -> Iterator[T]:
    """Yields the items, computing the next one on a thread.

    Reading takes one core, so it runs beside the tokenizer, which takes them all.
    """
    with ThreadPoolExecutor(1, "reading") as reader:
        pending = reader.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = reader.submit(next, items, None)
            yield item


@dataclasses.dataclass
class _Preparation:
    recipe: Recipe
    folder: str
    place: Place
    on_progress: Callable[[float], None]
    timeout_seconds: float
    done: float = 0  # The fraction of the source that is in the cache.
    tokenised: float = 0  # The fraction that this process has tokenised.
    seconds: float = 0  # Spent on `tokenised`.

    def run(self) -> None:
        units, index, hosts = self.recipe.units(), self.place.index, self.place.count
        # Each host makes its own share and then whatever is missing, so none waits for another.
        if len(units) >= hosts > 1:
            for unit in range(index, len(units), hosts):
                self._make_unit(unit, units[unit], lambda _: True)
        elif hosts > 1:
            for unit, files in enumerate(units):
                self._make_unit(unit, files, lambda number: number % hosts == index)
        self.done = 0
        parts = [self._make_unit(unit, files, lambda _: True) for unit, files in enumerate(units)]
        token_cache.write_manifest(self.folder, [part for unit in parts for part in unit])

    def _make_unit(
        self, unit: int, files: Sequence[storage.File], is_mine: Callable[[int], bool]
    ) -> list[Part]:
        total = sum(file.size for file in self.recipe.files)
        share = sum(file.size for file in files) / total if total else 1
        listing = f"{self.folder}/{unit:05}.json"  # Saves reading a finished unit again.
        parts = [read_part(self.folder, name) for name in _read_listing(listing, unit)]
        if parts and all(parts):
            self._advance(share)
            return list(filter(None, parts))
        names, parts, before = [], [], 0.0
        started = time.monotonic()
        for index, (items, fraction) in enumerate(_prefetch(_read_parts(self.recipe, files))):
            names.append(_part_name(unit, index))
            part, gain = read_part(self.folder, names[-1]), share * (fraction - before)
            if part is None and is_mine(unit + index):
                part = self._make_part(names[-1], items, gain, started)
            else:
                self._advance(gain)
            parts.append(part)
            before, started = fraction, time.monotonic()
        storage.write(listing, json.dumps(names).encode())
        return list(filter(None, parts))

    def _make_part(self, name: str, items: list[Sized | None], gain: float, started: float) -> Part:
        batches, kept, counts = _batches(items), [], collections.Counter[str]()
        for batch in batches:
            kept += self.recipe.encode(batch, counts)
            self.tokenised += gain / len(batches)
            self._advance(gain / len(batches))
            self._check_timeout(self.seconds + time.monotonic() - started)
        part = describe(name, kept, len(items) - len(kept), counts)
        write_part(self.folder, part, kept)
        self.seconds += time.monotonic() - started
        return part

    def _advance(self, gain: float) -> None:
        self.done += gain
        self.on_progress(min(1, self.done))

    def _check_timeout(self, seconds: float) -> None:
        # The estimate is made once, early, so that a slowdown near the end stops nothing.
        if seconds >= min(_SECONDS_TO_ESTIMATE, self.timeout_seconds) and self.tokenised:
            left = seconds / self.tokenised * (1 - self.done) / self.place.count
            if left > self.timeout_seconds:
                raise TooSlow(left)
            self.timeout_seconds = float("inf")
