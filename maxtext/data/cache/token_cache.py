"""The token cache: every document of a source, tokenised once, with its length.

    manifest.json        written last: the format version and the parts in order
    UNIT-PART.tokens     the part's documents end to end, then one uint32 length for each
    UNIT-PART.json       written after its tokens: a `Part`

Documents and tokens are numbered across parts, so nothing depends on where a part ends.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import json
import mmap
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from maxtext.errors import UserError
from maxtext.io import storage

FORMAT_VERSION = 1
_MODULUS, _BASE = 2**61 - 1, 0x1F3D5B79A2C4E687  # A polynomial hash of documents' CRCs.
_OPEN_PARTS = 128  # Bounded, as each memory-mapped file holds a file descriptor.


@dataclasses.dataclass(frozen=True)
class Part:
    """The description of one `.tokens` file, as its `.json` file and the manifest store it."""

    name: str
    documents: int
    tokens: int
    skipped: int  # Documents that were empty, null, or too short to hold a target.
    greatest_id: int
    digest: int
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # For the log.

    @property
    def dtype(self) -> np.dtype:
        """The type of the stored token ids: the narrowest that holds the greatest of them."""
        return np.min_scalar_type(self.greatest_id).newbyteorder("<")

    @property
    def size(self) -> int:
        """The size of the `.tokens` file in bytes."""
        return self.tokens * self.dtype.itemsize + 4 * self.documents


def write_part(
    folder: str,
    name: str,
    documents: Sequence[np.ndarray],
    skipped: int,
    counts: Mapping[str, int] | None = None,
) -> Part:
    """Writes documents of token ids, each [tokens], as one part, and returns its description."""
    digest = 0
    for document in documents:
        digest = (digest * _BASE + zlib.crc32(document.astype("<i4", copy=False)) + 1) % _MODULUS
    tokens = np.concatenate([np.zeros(0, np.int32), *documents])
    lengths = np.array([len(document) for document in documents], "<u4")
    greatest = int(tokens.max(initial=0))
    part = Part(name, len(documents), len(tokens), skipped, greatest, digest, dict(counts or {}))
    storage.write(
        f"{folder}/{name}.tokens", b"".join([tokens.astype(part.dtype).data, lengths.data])
    )
    storage.write(f"{folder}/{name}.json", json.dumps(dataclasses.asdict(part)).encode())
    return part


def read_part(folder: str, name: str) -> Part | None:
    """Returns the description of a part, or None if that part is not finished."""
    path = f"{folder}/{name}.json"
    return Part(**json.loads(storage.read(path))) if storage.exists(path) else None


def write_manifest(folder: str, parts: Sequence[Part]) -> None:
    """Writes the list of all parts, which marks the cache as complete."""
    manifest = {"format_version": FORMAT_VERSION, "parts": list(map(dataclasses.asdict, parts))}
    storage.write(f"{folder}/manifest.json", json.dumps(manifest).encode())


def is_complete(folder: str) -> bool:
    """Returns whether the folder holds a finished cache."""
    return storage.exists(f"{folder}/manifest.json")


class TokenCache:
    """Random access to a finished cache: memory-mapped if local, by range requests if not.

    Raises UserError if the manifest is damaged or a part has the wrong size.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        try:
            manifest = json.loads(storage.read(f"{folder}/manifest.json"))
            self._parts = parts = [Part(**entry) for entry in manifest["parts"]]
        except (ValueError, KeyError, TypeError):
            raise self._damaged("manifest.json") from None
        sizes = {os.path.basename(f.path): f.size for f in storage.find(f"{folder}/*.tokens")}
        for part in parts:
            if sizes.get(f"{part.name}.tokens") != part.size:
                raise self._damaged(f"{part.name}.tokens")
        self._first_document = list(itertools.accumulate((p.documents for p in parts), initial=0))
        self._first_token = list(itertools.accumulate((p.tokens for p in parts), initial=0))
        self.documents, self.tokens = self._first_document[-1], self._first_token[-1]
        self.skipped = sum(part.skipped for part in parts)
        self.counts = sum((collections.Counter(p.counts) for p in parts), collections.Counter())
        self.greatest_id = max((part.greatest_id for part in parts), default=0)
        self._remote = storage.is_remote(folder)
        self._mapped = functools.lru_cache(_OPEN_PARTS)(self._map)

    @property
    def digest(self) -> str:
        """A hash of all documents' tokens in order, whatever files and parts they are in."""
        digest = 0
        for part in self._parts:
            digest = (digest * pow(_BASE, part.documents, _MODULUS) + part.digest) % _MODULUS
        return f"{digest:016x}"

    def read_tokens(self, start: int, stop: int) -> np.ndarray:
        """Returns token ids, [stop - start], of all documents laid end to end."""
        return self._read(self._first_token, 0, start, stop)

    def read_lengths(self, start: int, stop: int) -> np.ndarray:
        """Returns the lengths in tokens of a range of documents: uint32 [stop - start]."""
        return self._read(self._first_document, 1, start, stop)

    def all_lengths(self, at_a_time: int) -> Iterator[np.ndarray]:
        """Yields the lengths of all documents, in arrays of up to `at_a_time`."""
        for start in range(0, self.documents, at_a_time):
            yield self.read_lengths(start, min(self.documents, start + at_a_time))

    def _read(self, firsts: list[int], column: int, start: int, stop: int) -> np.ndarray:
        """Returns a range of column 0 (tokens) or 1 (lengths). `firsts` has each part's start."""
        pieces = []
        while start < stop:
            index = bisect.bisect_right(firsts, start) - 1
            first, end = firsts[index], min(stop, firsts[index + 1])
            if self._remote:
                pieces.append(self._fetch(index, column, start - first, end - first))
            else:
                pieces.append(self._mapped(index)[column][start - first : end - first])
            start = end
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _columns(self, index: int) -> tuple[tuple[np.dtype, int, int], ...]:
        """Returns the dtype, count and byte offset of a part's tokens, and of its lengths."""
        part = self._parts[index]
        lengths_at = part.tokens * part.dtype.itemsize
        return (part.dtype, part.tokens, 0), (np.dtype("<u4"), part.documents, lengths_at)

    def _path(self, index: int) -> str:
        return f"{self.folder}/{self._parts[index].name}.tokens"

    def _map(self, index: int) -> list[np.ndarray]:
        with open(self._path(index), "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return [np.frombuffer(content, *column) for column in self._columns(index)]

    def _fetch(self, index: int, column: int, start: int, stop: int) -> np.ndarray:
        dtype, _, offset = self._columns(index)[column]
        bounds = offset + start * dtype.itemsize, offset + stop * dtype.itemsize
        return np.frombuffer(storage.read(self._path(index), *bounds), dtype)

    def _damaged(self, name: str) -> UserError:
        return UserError(
            f"the token cache {self.folder} is damaged ({name}); delete that folder, "
            "and it will be made again"
        )
