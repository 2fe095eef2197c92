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
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from maxtext import errors
from maxtext.data.cache import part as part_files
from maxtext.data.cache.part import LENGTH, Part, PartDamaged, PartReader
from maxtext.errors import UserError
from maxtext.io import sealed, storage

FORMAT_VERSION = 2
# The readers that are kept. A local one holds a file descriptor; one of a bucket, only checksums.
_OPEN_PARTS, _OPEN_REMOTE_PARTS = 128, 8192
_REQUESTS = 32
_BYTES_TO_VERIFY = 2**24  # At a time.
T = TypeVar("T")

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


def _read_manifest(folder: str) -> list[Part]:
    try:
        stored = json.loads(storage.read(f"{folder}/manifest.json"))
        manifest = sealed.unseal(stored, is_required=stored["format_version"] >= 2)
        return [Part(**entry) for entry in manifest["parts"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ManifestDamaged(f"the token cache {folder} is damaged (manifest.json)") from None


class TokenCache:
    """Random access to a finished cache, local or in a bucket.

    Opening it, and every read, raises UserError for damage that `rebuild` cannot mend.
    """

    def __init__(self, folder: str, rebuild: Rebuild | None = None) -> None:
        self.folder, self._rebuild = folder, rebuild
        self._parts = parts = _read_manifest(folder)
        self._first_document = list(itertools.accumulate((p.documents for p in parts), initial=0))
        self._first_token = list(itertools.accumulate((p.tokens for p in parts), initial=0))
        self.documents, self.tokens = self._first_document[-1], self._first_token[-1]
        self.skipped = sum(part.skipped for part in parts)
        self.counts = sum((collections.Counter(p.counts) for p in parts), collections.Counter())
        self.greatest_id = max((part.greatest_id for part in parts), default=0)

        is_remote, self._mending = storage.is_remote(folder), threading.Lock()
        limit = _OPEN_REMOTE_PARTS if is_remote else _OPEN_PARTS
        self._reader = functools.lru_cache(limit)(self._open)
        self._times_mended = collections.Counter[int]()  # By part. It retires that part's reader.
        self._crc_files: dict[int, bytes] = {}  # Those that could not be written, by part.
        self._summed_lengths: dict[int, int] = {}  # See `_lengths`.
        self._mend_wrong_sizes()
        if is_remote:  # Else the first read of each part would wait for two requests.
            with ThreadPoolExecutor(_REQUESTS) as requests:
                for index in range(min(limit, len(parts))):
                    requests.submit(self._reader_of, index)  # A read will meet any error again.

    @property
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
        for start in range(0, self.documents, at_a_time):
            yield self.read_lengths(start, min(self.documents, start + at_a_time))

    def verify(self, on_progress: Callable[[float], None]) -> None:
        """Reads every byte, and so mends any damage. `on_progress` gets the share that is done."""
        for index, part in enumerate(self._parts):
            for start in range(0, part.size, _BYTES_TO_VERIFY):
                stop = min(part.size, start + _BYTES_TO_VERIFY)
                self._with_mending(self._bytes, index, start, stop)
            on_progress((index + 1) / len(self._parts))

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
        # Version 1 has only a digest of the whole part. Every start reads all lengths, and must not
        # read all tokens for that. So the lengths are added up now, and compared again when the
        # first tokens are wanted, and the part is checked whole.
        content = reader.read_unchecked(part.lengths_at, part.size)
        lengths = part_files.checked_lengths(content, part)
        self._summed_lengths[index] = zlib.crc32(content)
        return lengths[start:stop]

    def _bytes(self, index: int, start: int, stop: int) -> bytes:
        return self._reader_of(index).read(start, stop)

    def _reader_of(self, index: int) -> PartReader:
        return self._reader(index, self._times_mended[index])

    def _open(self, index: int, times_mended: int) -> PartReader:
        part = self._parts[index]
        crc_file = self._crc_files.get(index) or part_files.read_crc_file(self.folder, part)
        return PartReader(self.folder, part, crc_file)

    def _with_mending(
        self, read: Callable[[int, int, int], T], index: int, start: int, stop: int
    ) -> T:
        """Returns what `read` does for a range of one part, which is first mended if need be."""
        with _ignoring_damage():
            return read(index, start, stop)
        with self._mending:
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
        if crc_file:
            try:
                storage.write(f"{self.folder}/{part.name}.crc", crc_file)
            except OSError:  # A finished cache may be read-only.
                self._crc_files[index] = crc_file
        else:
            self._make_again(index)
        self._times_mended[index] += 1

    def _make_again(self, index: int) -> None:
        if not self._rebuild:
            raise self._damaged(index, "its source is not known")
        part = self._parts[index]
        try:
            self._rebuild(part, self._parts)
        except (UserError, OSError) as error:
            cause = errors.describe(error) if isinstance(error, OSError) else str(error)
            raise self._damaged(index, f"it cannot be made again ({cause})") from None
        if (used := self._summed_lengths.pop(index, None)) is not None:
            lengths = storage.read(f"{self.folder}/{part.name}.tokens", part.lengths_at)
            if zlib.crc32(lengths) != used:
                raise UserError(
                    f"the token cache {self.folder} was damaged ({part.name}.tokens) in lengths "
                    "that had already laid out the rows. It is mended; run the command again"
                )

    def _damaged(self, index: int, cause: str) -> UserError:
        return UserError(
            f"the token cache {self.folder} is damaged ({self._parts[index].name}.tokens), and "
            f"{cause}; to make it anew, delete that folder or choose another data_cache_dir"
        )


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
