"""The token cache: every document of a source, tokenised once, with its length.

A cache is a folder of parts (see `part.py`) and a manifest.json, which is written last and lists
them in order. Documents and tokens are numbered across parts, so nothing depends on where a part
ends. A part that turns out to be damaged is mended before any of it is returned.
"""

import bisect
import collections
import contextlib
import dataclasses
import errno
import functools
import itertools
import json
import logging
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from maxtext import errors
from maxtext.data.cache import part as part_files
from maxtext.data.cache import summaries, usage
from maxtext.data.cache.part import LENGTH, Part, PartDamaged, PartReader
from maxtext.errors import UserError
from maxtext.io import sealed, storage
from maxtext.runtime.cluster import Place

FORMAT_VERSION = 2
# The readers that are kept. A local one holds a file descriptor; one of a bucket, only checksums.
_OPEN_PARTS, _OPEN_REMOTE_PARTS = 128, 8192
# A cache of more parts keeps summaries. In a bucket, its checksums are fetched only as needed.
MANY_PARTS = 1024
_BYTES_TO_VERIFY = 2**24  # At a time.
_LENGTHS_TO_FETCH, _PARTS_TO_FETCH = 2**23, 2048  # From a bucket, in one group.
_GROUPS_AHEAD, _PARTS_AHEAD = 2, 64
_ALONE = Place()
T = TypeVar("T")
log = logging.getLogger(__name__)

# Writes a damaged part again from its source. It is also given the cache's other parts, of which it
# may write those that are missing. Raises UserError or OSError if it cannot.
Rebuild = Callable[[Part, Sequence[Part]], None]


class ManifestDamaged(UserError):
    """A cache's manifest is not as it was written."""


def write_manifest(folder: str, parts: Sequence[Part]) -> None:
    """Writes the list of all parts, which marks the cache as complete."""
    manifest = {"format_version": FORMAT_VERSION, "parts": list(map(dataclasses.asdict, parts))}
    storage.write(f"{folder}/manifest.json", json.dumps(sealed.seal(manifest)).encode())


def is_complete(folder: str) -> bool:
    """Returns whether the folder holds a finished cache."""
    return storage.exists(f"{folder}/manifest.json")


def has_whole_manifest(folder: str) -> bool:
    """Returns whether the folder holds a finished cache whose manifest is not damaged."""
    try:
        read_manifest(folder)
    except (FileNotFoundError, ManifestDamaged):
        return False
    return True


def read_manifest(folder: str) -> list[Part]:
    """Returns a cache's parts. Raises ManifestDamaged, or FileNotFoundError if it is unfinished."""
    try:
        stored = json.loads(storage.read(f"{folder}/manifest.json"))
        manifest = sealed.unseal(stored, is_required=stored["format_version"] >= 2)
        return [Part(**entry) for entry in manifest["parts"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ManifestDamaged(f"the token cache {folder} is damaged (manifest.json)") from None


class TokenCache:
    """Random access to a finished cache, local or in a bucket.

    Opening it, and every read, raises UserError for damage that `rebuild` cannot mend. `place` is
    this process's among those that have it open, of which only one may write a name in a bucket.
    """

    def __init__(self, folder: str, rebuild: Rebuild | None = None, place: Place = _ALONE) -> None:
        self.folder, self._rebuild, self._is_remote = folder, rebuild, storage.is_remote(folder)
        self.hold: usage.Hold | None = None  # Kept here, it lasts as long as the cache is read.
        self._place = place if self._is_remote else _ALONE
        self._parts = parts = read_manifest(folder)
        self._first_document = list(itertools.accumulate((p.documents for p in parts), initial=0))
        self._first_token = list(itertools.accumulate((p.tokens for p in parts), initial=0))
        self.documents, self.tokens = self._first_document[-1], self._first_token[-1]
        self.skipped = sum(part.skipped for part in parts)
        self.counts = collections.Counter[str]()
        for part in parts:
            self.counts.update({label: count for label, count in part.counts.items() if count})
        self.greatest_id = max((part.greatest_id for part in parts), default=0)

        self._mending, self._making = [threading.Lock() for _ in parts], threading.Lock()
        limit = _OPEN_REMOTE_PARTS if self._is_remote else _OPEN_PARTS
        self._reader = functools.lru_cache(limit)(self._open)
        self._times_mended = collections.Counter[int]()  # By part. A change opens a new reader.
        # By part, those that were fetched ahead or were not written. None: the part has none.
        self._crc_files: dict[int, bytes | None] = {}
        self._summed_lengths: dict[int, int] = {}  # See `_sum_lengths`.
        if not self._is_remote:  # An upload is whole or absent, and listing a bucket is slow.
            self._mend_wrong_sizes()
        elif len(parts) <= MANY_PARTS:  # Else a row's first read of a part takes two requests.
            self._fetch_crc_files()

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all documents' tokens in order, whatever files and parts they are in."""
        return f"{part_files.joint_digest(self._parts):016x}"

    def read_tokens(self, start: int, stop: int) -> np.ndarray:
        """Returns token ids, [stop - start], of all documents laid end to end."""
        return self._read(self._first_token, self._tokens, start, stop)

    def read_lengths(self, start: int, stop: int) -> np.ndarray:
        """Returns the lengths in tokens of a range of documents: uint32 [stop - start]."""
        return self._read(self._first_document, self._lengths, start, stop)

    def all_lengths(self, at_a_time: int) -> Iterator[np.ndarray]:
        """Yields the lengths of all documents, in arrays of up to `at_a_time`."""
        return regrouped(self._lengths_by_part(at_a_time), at_a_time)

    def tokens_by_part(self) -> Iterator[np.ndarray]:
        """Yields all token ids, a part at a time. A bucket is asked for many parts at once."""
        ranges = ((a, b) for a, b in itertools.pairwise(self._first_token) if a < b)
        with ThreadPoolExecutor(_PARTS_AHEAD if self._is_remote else 1, "parts") as readers:
            later = (readers.submit(self.read_tokens, *own) for own in ranges)
            pending = collections.deque(itertools.islice(later, _PARTS_AHEAD))
            while pending:
                yield pending.popleft().result()
                pending.extend(itertools.islice(later, 1))

    def summary(self, name: str, compute: Callable[[], summaries.Arrays]) -> summaries.Arrays:
        """Returns the arrays that `compute` makes from `all_lengths`.

        A cache of many parts stores them under that name, so a later start reads only one file.
        """
        if len(self._parts) <= MANY_PARTS:
            return compute()
        path = summaries.path(self.folder, self.digest, name)
        if stored := summaries.read(path):
            self._summed_lengths |= dict(stored.pop("summed_lengths").tolist())
            return stored
        arrays = compute()
        if self._place.index == 0:
            summed = np.array(list(self._summed_lengths.items()), np.int64)
            try:
                summaries.write(path, arrays | {"summed_lengths": summed})
            except OSError as error:  # A finished cache may be read-only.
                log.warning(
                    f"Every start will read the lengths of {len(self._parts):,} parts, as their "
                    f"summary cannot be stored ({errors.describe(error)}). `maxtext prepare` "
                    "stores it, where it may write"
                )
        return arrays

    def verify(self, on_progress: Callable[[float], None]) -> None:
        """Reads every byte, and so mends any damage. `on_progress` gets the share that is done.

        The processes that have a bucket's cache open each take their own share of its parts.
        """
        for index in filter(self._is_ours, range(len(self._parts))):
            for start in range(0, size := self._parts[index].size, _BYTES_TO_VERIFY):
                self._with_mending(self._bytes, index, start, min(size, start + _BYTES_TO_VERIFY))
            on_progress((index + 1) / len(self._parts))

    def _is_ours(self, index: int) -> bool:
        return index % self._place.count == self._place.index

    def _fetch_crc_files(self) -> None:
        ranges = [(f"{self.folder}/{p.name}.crc", 0, p.crc_size + 1) for p in self._parts]
        for index, found in enumerate(storage.read_ranges(ranges)):
            if isinstance(found, bytes | FileNotFoundError):  # A read will meet any other error.
                self._crc_files[index] = found if isinstance(found, bytes) else None

    def _lengths_by_part(self, at_a_time: int) -> Iterator[np.ndarray]:
        """Yields all lengths in order. A bucket is asked for those of many parts at once."""
        if not self._is_remote:
            for start in range(0, self.documents, at_a_time):
                yield self.read_lengths(start, min(self.documents, start + at_a_time))
            return
        indices = [index for index, part in enumerate(self._parts) if part.documents]
        largest = max((part.documents for part in self._parts), default=0)
        count = max(1, min(_PARTS_TO_FETCH, _LENGTHS_TO_FETCH // max(1, largest)))
        groups = [indices[at : at + count] for at in range(0, len(indices), count)]
        with ThreadPoolExecutor(_GROUPS_AHEAD, "lengths") as fetchers:
            ranges = (list(map(self._range_of_lengths, group)) for group in groups)
            later = (fetchers.submit(storage.read_ranges, own) for own in ranges)
            pending = collections.deque(itertools.islice(later, _GROUPS_AHEAD))
            for group in groups:
                fetched = pending.popleft().result()
                pending.extend(itertools.islice(later, 1))
                yield from map(self._fetched_lengths, group, fetched)

    def _range_of_lengths(self, index: int) -> tuple[str, int, int]:
        part = self._parts[index]
        start, stop = part.lengths_at, part.size
        if self._crc_files.get(index):
            start, stop = part.whole_blocks(start, stop)
        return f"{self.folder}/{part.name}.tokens", start, stop

    def _fetched_lengths(self, index: int, content: bytes | OSError) -> np.ndarray:
        """Returns a part's lengths from the content of its `_range_of_lengths`, if that is good."""
        part = self._parts[index]
        with _ignoring_damage():
            if isinstance(content, OSError):
                raise content
            if not self._crc_files.get(index):
                return self._sum_lengths(index, content)
            checked = self._reader_of(index).checked(content, part.lengths_at, part.size)
            return np.frombuffer(checked, LENGTH)
        return self._with_mending(self._lengths, index, 0, part.documents)

    def _read(
        self, firsts: list[int], read: Callable[[int, int, int], np.ndarray], start: int, stop: int
    ) -> np.ndarray:
        """Returns a range of tokens or lengths. `firsts` has the number of each part's first."""
        pieces = []
        while start < stop:
            index = bisect.bisect_right(firsts, start) - 1
            first, end = firsts[index], min(stop, firsts[index + 1])
            pieces.append(self._with_mending(read, index, start - first, end - first))
            start = end
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _tokens(self, index: int, start: int, stop: int) -> np.ndarray:
        dtype = self._parts[index].dtype
        return np.frombuffer(
            self._bytes(index, start * dtype.itemsize, stop * dtype.itemsize), dtype
        )

    def _lengths(self, index: int, start: int, stop: int) -> np.ndarray:
        part, reader = self._parts[index], self._reader_of(index)
        if reader.has_checksums:
            bounds = (part.lengths_at + LENGTH.itemsize * at for at in (start, stop))
            return np.frombuffer(reader.read(*bounds), LENGTH)
        content = reader.read_unchecked(part.lengths_at, part.size)
        return self._sum_lengths(index, content)[start:stop]

    def _sum_lengths(self, index: int, content: bytes) -> np.ndarray:
        """Returns all of a part's lengths from their bytes, checked only by their sum.

        That is for a start that must not read more: version 1 has only a digest of the whole part,
        and a bucket's checksums cost a request. If a later read finds the part damaged, the lengths
        that were used are compared with the right ones.
        """
        lengths = part_files.checked_lengths(content, self._parts[index])
        self._summed_lengths.setdefault(index, zlib.crc32(content))
        return lengths

    def _bytes(self, index: int, start: int, stop: int) -> bytes:
        return self._reader_of(index).read(start, stop)

    def _reader_of(self, index: int) -> PartReader:
        return self._reader(index, self._times_mended[index])

    def _open(self, index: int, times_mended: int) -> PartReader:
        part = self._parts[index]
        if index in self._crc_files:
            return PartReader(self.folder, part, self._crc_files[index])
        return PartReader(self.folder, part, part_files.read_crc_file(self.folder, part))

    def _with_mending(
        self, read: Callable[[int, int, int], T], index: int, start: int, stop: int
    ) -> T:
        """Returns what `read` does for a range of one part, which is first mended if need be."""
        with _ignoring_damage():
            return read(index, start, stop)
        with self._mending[index]:
            with _ignoring_damage():  # Another thread may have mended it meanwhile.
                return read(index, start, stop)
            self._mend(index)
            with _ignoring_damage():
                return read(index, start, stop)
        raise self._damaged(index, "it does not read back as it was written")

    def _mend_wrong_sizes(self) -> None:
        sizes = {os.path.basename(f.path): f.size for f in storage.find(f"{self.folder}/*.tokens")}
        for index, part in enumerate(self._parts):
            if sizes.get(f"{part.name}.tokens") != part.size:
                self._mend(index)

    def _mend(self, index: int) -> None:
        """Makes a part's checksums if its tokens are whole, and else the part itself."""
        part, crc_file = self._parts[index], None
        with _ignoring_damage():
            crc_file = part_files.compute_crc_file(self.folder, part)
        self._crc_files.pop(index, None)
        if not crc_file:
            with self._making:
                self._make_again(index)
        elif not self._store_crc_file(index, crc_file):
            self._crc_files[index] = crc_file
        self._times_mended[index] += 1
        if not crc_file:
            self._require_lengths_as_used(index)

    def _store_crc_file(self, index: int, content: bytes) -> bool:
        """Writes a part's checksums if that falls to this process. Returns whether it did."""
        if self._is_ours(index):
            with contextlib.suppress(OSError):  # A finished cache may be read-only.
                storage.write(f"{self.folder}/{self._parts[index].name}.crc", content)
                return True
        return False

    def _make_again(self, index: int) -> None:
        if not self._rebuild:
            raise self._damaged(index, "its source is not known")
        part = self._parts[index]
        try:
            self._rebuild(part, self._parts)
        except (UserError, OSError) as error:
            cause = errors.describe(error) if isinstance(error, OSError) else str(error)
            raise self._damaged(index, f"it cannot be made again ({cause})") from None

    def _require_lengths_as_used(self, index: int) -> None:
        """Raises UserError if a part that is mended has other lengths than `_sum_lengths` gave."""
        if (used := self._summed_lengths.pop(index, None)) is None:
            return
        part = self._parts[index]
        if zlib.crc32(storage.read(f"{self.folder}/{part.name}.tokens", part.lengths_at)) != used:
            summaries.remove_all(self.folder)
            raise UserError(
                f"the token cache {self.folder} was damaged ({part.name}.tokens) in lengths "
                "that had already laid out the rows. It is mended; run the command again"
            )

    def _damaged(self, index: int, cause: str) -> UserError:
        return UserError(
            f"the token cache {self.folder} is damaged ({self._parts[index].name}.tokens), and "
            f"{cause}; to make it anew, delete that folder or choose another data_cache_dir"
        )


def regrouped(arrays: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yields the same numbers in arrays of `size`, and then any that are left."""
    waiting, count = [], 0
    for array in arrays:
        waiting.append(array)
        if (count := count + len(array)) >= size:
            joined, whole = np.concatenate(waiting), count - count % size
            yield from np.split(joined[:whole], whole // size)
            waiting, count = [joined[whole:]], count - whole
    if count:
        yield np.concatenate(waiting)


@contextlib.contextmanager
def _ignoring_damage() -> Iterator[None]:
    """Goes on after the context if a part is damaged, is gone, or lies on a bad sector."""
    try:
        yield
    except (PartDamaged, FileNotFoundError):
        pass
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ESTALE):
            raise
