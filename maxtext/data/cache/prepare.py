"""Writes the token cache, and writes a damaged part of it again.

The files are grouped into units and each unit's documents into parts, by sizes alone. So any
process that makes a part makes the same bytes, and writes them atomically: that is all it takes
to resume after a kill, and to be safe beside another run. The processes of one job also divide the
work, so that each file has one writer.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from maxtext.data.cache import index as indices
from maxtext.data.cache import token_cache
from maxtext.data.cache.part import (
    Part,
    PartDamaged,
    compute_crc_file,
    describe,
    read_part,
    write_part,
)
from maxtext.data.cache.recipe import Recipe, item_size
from maxtext.data.cache.team import Team
from maxtext.data.readers.stream import open_stream
from maxtext.data.text.tokenizers import CORES
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.runtime.cluster import Place

PART_SIZE = 2**24  # A part is closed once it has this many characters or token ids.
_SECONDS_TO_ESTIMATE = 3
_REQUESTS = 64  # Open at once, to see which parts are finished.
T = TypeVar("T")
log = logging.getLogger(__name__)


class TooSlow(Exception):
    """Preparing the cache would take longer than allowed. `seconds` is the estimate."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def prepare(
    recipe: Recipe,
    root: str,
    place: Place,
    on_progress: Callable[[float], None],
    timeout_seconds: float = float("inf"),
) -> token_cache.TokenCache:
    """Returns the recipe's token cache under `root`, and first writes whatever it lacks.

    `place` is this process's among those that may share the work, and `on_progress` gets the
    fraction that is done. Raises TooSlow if the work is estimated to take over `timeout_seconds`.
    """
    folder = recipe.folder(root)
    rebuild = functools.partial(_rebuild, recipe, folder, place)
    if token_cache.is_complete(folder):
        try:
            return token_cache.TokenCache(folder, rebuild, place)
        except token_cache.ManifestDamaged as damage:
            log.warning("%s; listing its parts again", damage)
    _Preparation(recipe, folder, place, on_progress, timeout_seconds).run()
    return token_cache.TokenCache(folder, rebuild, place)


def stored_index(recipe: Recipe, root: str, place: Place) -> token_cache.TokenCache | None:
    """Returns the index of the recipe's cache. None if it has none, as from an earlier release."""
    folder = indices.folder(recipe.folder(root))
    with contextlib.suppress(FileNotFoundError, token_cache.ManifestDamaged):
        rebuild = functools.partial(_rebuild, recipe, folder, place)
        return token_cache.TokenCache(folder, rebuild, place)
    return None


def prepare_index(
    recipe: Recipe,
    root: str,
    place: Place,
    on_progress: Callable[[float], None],
    timeout_seconds: float = float("inf"),
) -> token_cache.TokenCache:
    """Returns the index of the recipe's cache, and first writes what it lacks; see `prepare`."""
    if found := stored_index(recipe, root, place):
        return found
    folder = recipe.folder(root)
    _Preparation(recipe, folder, place, on_progress, timeout_seconds, needs_index=True).run()
    rebuild = functools.partial(_rebuild, recipe, indices.folder(folder), place)
    return token_cache.TokenCache(indices.folder(folder), rebuild, place)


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
    if place.count == 1 or not storage.is_remote(folder):
        _write_again(recipe, folder, damaged, parts)
        return
    # All processes may find the damage at once, and only one may write a name in a bucket.
    with Team(f"{folder}/mending/{damaged.name.partition('-')[0]}", place) as team:
        if team.await_last_turn(functools.partial(_is_whole, folder, damaged)):
            _write_again(recipe, folder, damaged, parts)


def _is_whole(folder: str, part: Part) -> bool:
    with contextlib.suppress(PartDamaged, FileNotFoundError):
        return compute_crc_file(folder, part) == storage.read(f"{folder}/{part.name}.crc")
    return False


def _write_again(recipe: Recipe, folder: str, damaged: Part, parts: Sequence[Part]) -> None:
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
        results = [recipe.encode(batch, collections.Counter()) for batch in _batches(items)]
        kept = [tokens for result in results for tokens in result.documents]
        if os.path.basename(folder) == indices.FOLDER:
            kept = indices.as_documents([x for result in results for x in result.numbers])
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


def _listing_path(folder: str, unit: int) -> str:
    return f"{folder}/{unit:05}.json"


def _read_listing(folder: str, unit: int) -> list[str]:
    """Returns the names of a unit's parts; none if their list is not written, or is damaged."""
    try:
        names = json.loads(storage.read(_listing_path(folder, unit)))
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
                size += item_size(document)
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


class _Finished(NamedTuple):
    """The descriptions of a part, and of its index. An earlier release, or a kill, leaves none."""

    part: Part
    of_index: Part | None


@dataclasses.dataclass
class _Preparation:
    """One process's share of writing a cache's missing parts, with its progress and timeout."""

    recipe: Recipe
    folder: str
    place: Place
    on_progress: Callable[[float], None]
    timeout_seconds: float
    needs_index: bool = False  # Whether a part without its index is unfinished.
    done: float = 0  # The fraction of the source that is in the cache.
    tokenised: float = 0  # The fraction that this process has tokenised.
    seconds: float = 0  # Spent on `tokenised`.
    team: Team | None = None

    def run(self) -> None:
        if self.place.count == 1:
            self._finish()
            return
        index, count = self.place.index, self.place.count
        last = indices.folder(self.folder) if self.needs_index else self.folder
        is_done = functools.partial(token_cache.has_whole_manifest, last)
        with Team(f"{self.folder}/preparing", self.place) as self.team:
            self._make_share(lambda number: number % count == index)
            self.team.await_arrivals(is_done)
            if not is_done():
                self._make_share_of_absent(self.team)
            if self.team.await_last_turn(is_done):
                self._finish()

    @functools.cached_property
    def _units(self) -> list[list[storage.File]]:
        return self.recipe.units()

    @functools.cached_property
    def _bytes(self) -> int:
        return sum(file.size for file in self.recipe.files)

    def _make_share(self, is_mine: Callable[[int], bool]) -> None:
        """Makes the units whose numbers are this process's; of few units, such parts of each."""
        units = range(len(self._units))
        if len(units) >= self.place.count:
            for unit in filter(is_mine, units):
                self._make_units([unit], lambda _: True)
        else:
            self._make_units(units, is_mine)

    def _make_share_of_absent(self, team: Team) -> None:
        """Takes turns with the processes that are here to do the work of those that are not."""
        present, count = team.members(), self.place.count
        absent = {index: at for at, index in enumerate(sorted({*range(count)} - {*present}))}

        def is_mine(number: int) -> bool:
            lap, owner = divmod(number, count)
            if owner not in absent:
                return False
            helper = present[(lap * len(absent) + absent[owner]) % len(present)]
            return helper == self.place.index and owner not in team.members()  # It may be late.

        if absent:
            self.done = 0
            self._make_share(is_mine)

    def _finish(self) -> None:
        """Makes whatever is missing, and writes the manifest."""
        self.done = 0
        finished = self._make_units(range(len(self._units)), lambda _: True)
        if len(of_index := [own.of_index for own in finished if own.of_index]) == len(finished):
            token_cache.write_manifest(indices.folder(self.folder), of_index)
        if not (self.needs_index and token_cache.has_whole_manifest(self.folder)):
            token_cache.write_manifest(self.folder, [own.part for own in finished])

    def _finished(self, name: str) -> _Finished | None:
        """Returns the descriptions of a part, unless there is work left on it."""
        if not (part := read_part(self.folder, name)):
            return None
        of_index = read_part(indices.folder(self.folder), name)
        return _Finished(part, of_index) if of_index or not self.needs_index else None

    def _make_units(self, units: Sequence[int], is_mine: Callable[[int], bool]) -> list[_Finished]:
        """Makes this process's missing parts of these units. Returns all that it knows of."""
        with ThreadPoolExecutor(_REQUESTS if storage.is_remote(self.folder) else 1) as requests:
            listings = list(requests.map(functools.partial(_read_listing, self.folder), units))
            names = [name for listing in listings for name in listing]
            finished = {own.part.name: own for own in requests.map(self._finished, names) if own}
        parts = []
        for unit, listing in zip(units, listings, strict=True):
            size = sum(file.size for file in self._units[unit])
            share = size / self._bytes if self._bytes else 1
            if listing and all(name in finished for name in listing):
                self._advance(share)
                parts += [finished[name] for name in listing]
            else:
                parts += self._make_unit(unit, share, is_mine, listing)
        return parts

    def _make_unit(
        self, unit: int, share: float, is_mine: Callable[[int], bool], listing: list[str]
    ) -> list[_Finished]:
        names, parts, before, started = [], [], 0.0, time.monotonic()
        source = _read_parts(self.recipe, self._units[unit])
        for index, (items, fraction) in enumerate(_prefetch(source)):
            names.append(_part_name(unit, index))
            gain = share * (fraction - before)
            if not is_mine(unit + index):
                self._advance(gain)
            elif part := self._finished(names[-1]):
                self._advance(gain)
                parts.append(part)
            else:
                parts.append(self._make_part(names[-1], items, gain, started))
            before, started = fraction, time.monotonic()
        if names != listing and is_mine(unit):  # It saves reading a finished unit again.
            storage.write(_listing_path(self.folder, unit), json.dumps(names).encode())
        return parts

    def _make_part(
        self, name: str, items: list[Sized | None], gain: float, started: float
    ) -> _Finished:
        """Writes a part, unless it is there, and then its index."""
        stored = read_part(self.folder, name) if self.needs_index else None
        if stored and (known := self.recipe.index_of(items, stored)) is not None:
            self._count_work(gain, started)
            finished = _Finished(stored, indices.write(self.folder, name, known))
        else:
            batches, kept, numbers, counts = _batches(items), [], [], collections.Counter[str]()
            for batch in batches:
                encoded = self.recipe.encode(batch, counts)
                kept += encoded.documents
                numbers += encoded.numbers
                self._count_work(gain / len(batches), started)
            part = describe(name, kept, len(items) - len(kept), counts)
            if stored and not stored.has_content_of(part):
                raise UserError(
                    f"the token cache {self.folder} has no index, and its source now gives other "
                    "tokens; remove it with `maxtext cache`, or choose another data_cache_dir"
                )
            if not stored:
                write_part(self.folder, part, kept)
            finished = _Finished(stored or part, indices.write(self.folder, name, numbers))
        self.seconds += time.monotonic() - started
        return finished

    def _count_work(self, gain: float, started: float) -> None:
        self.tokenised += gain
        self._advance(gain)
        self._check_timeout(self.seconds + time.monotonic() - started)

    def _advance(self, gain: float) -> None:
        self.done += gain
        self.on_progress(min(1, self.done))

    def _check_timeout(self, seconds: float) -> None:
        # The estimate is made once, early, so that a slowdown near the end stops nothing.
        if seconds >= min(_SECONDS_TO_ESTIMATE, self.timeout_seconds) and self.tokenised:
            left = seconds / self.tokenised * (1 - self.done) / self._sharers()
            if left > self.timeout_seconds:
                raise TooSlow(left)
            self.timeout_seconds = float("inf")

    def _sharers(self) -> int:
        """Returns how many processes share the work. Of a local folder, only those that see it."""
        if self.team and not storage.is_remote(self.folder):
            return len(self.team.members())
        return self.place.count
