"""One part of the token cache: its three files, and reading it with checks.

    UNIT-PART.tokens     the part's documents end to end, then one uint32 length for each
    UNIT-PART.crc        a checksum of the description, then one of each block of `.tokens`
    UNIT-PART.json       written last: the description, a `Part`

Every read checks the blocks that it touches. So the cost of checking follows what a run reads, and
not the size of the cache.
"""

import dataclasses
import json
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import google_crc32c
import numpy as np

from maxtext.io import storage

BLOCK_BYTES = 2**13
LENGTH = np.dtype("<u4")
_MODULUS, _BASE = 2**61 - 1, 0x1F3D5B79A2C4E687  # A polynomial hash of documents' CRCs.
_TOKENS_AT_A_TIME = 2**20


class PartDamaged(Exception):
    """A part's files are not as they were written."""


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
    def lengths_at(self) -> int:
        """Where the lengths start in the `.tokens` file, in bytes."""
        return self.tokens * self.dtype.itemsize

    @property
    def size(self) -> int:
        """The size of the `.tokens` file in bytes."""
        return self.lengths_at + LENGTH.itemsize * self.documents

    @property
    def crc_size(self) -> int:
        """The size of the `.crc` file in bytes."""
        return 4 * (1 + -(-self.size // BLOCK_BYTES))

    def whole_blocks(self, start: int, stop: int) -> tuple[int, int]:
        """Returns a range of the `.tokens` file, widened to the blocks that have checksums."""
        return start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, self.size)

    @property
    def checksum(self) -> int:
        """A checksum of these fields. It ties a `.crc` file to its part."""
        return google_crc32c.value(json.dumps(vars(self), sort_keys=True).encode())

    def has_content_of(self, other: "Part") -> bool:
        """Returns whether the two describe the same `.tokens` file."""
        ours, theirs = ((p.documents, p.tokens, p.digest, p.size) for p in (self, other))
        return ours == theirs


def joint_digest(parts: Iterable[Part]) -> int:
    """Returns the digest that one part with all of their documents would have."""
    digest = 0
    for part in parts:
        digest = (digest * pow(_BASE, part.documents, _MODULUS) + part.digest) % _MODULUS
    return digest


def describe(
    name: str,
    documents: Sequence[np.ndarray],
    skipped: int,
    counts: Mapping[str, int] | None = None,
) -> Part:
    """Returns the description of a part with these documents of token ids, each [tokens]."""
    # Unsigned, as they are stored: the bits of an example's negative weight make a negative number.
    greatest = max((int(ids.view("<u4").max(initial=0)) for ids in _pieces(documents)), default=0)
    tokens, digest = sum(map(len, documents)), _digest(documents)
    return Part(name, len(documents), tokens, skipped, greatest, digest, dict(counts or {}))


def write_part(folder: str, part: Part, documents: Sequence[np.ndarray]) -> None:
    """Writes the three files of a part. It makes no whole copy of the tokens."""
    with storage.writing(f"{folder}/{part.name}.tokens") as path, open(path, "w+b") as file:
        for ids in _pieces(documents):
            file.write(ids.astype(part.dtype).data)
        file.write(np.array([len(document) for document in documents], LENGTH).data)
        file.seek(0)
        checksums = _crc_file(part, iter(lambda: file.read(BLOCK_BYTES), b""))
    storage.write(f"{folder}/{part.name}.crc", checksums)
    storage.write(f"{folder}/{part.name}.json", json.dumps(dataclasses.asdict(part)).encode())


def read_part(folder: str, name: str) -> Part | None:
    """Returns the description of a part, or None if that is not finished, or is damaged."""
    try:
        part = Part(**json.loads(storage.read(f"{folder}/{name}.json")))
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return None
    checksums = read_crc_file(folder, part)
    return part if part.name == name and (checksums is None or _fits(checksums, part)) else None


def read_crc_file(folder: str, part: Part) -> bytes | None:
    """Returns the content of a part's `.crc` file. None if it has none, as in version 1."""
    try:
        return storage.read(f"{folder}/{part.name}.crc")
    except FileNotFoundError:
        return None


def compute_crc_file(folder: str, part: Part) -> bytes:
    """Reads a whole part, checks it against its digest, and returns what its `.crc` should hold."""
    content = storage.read(f"{folder}/{part.name}.tokens")
    if len(content) != part.size:
        raise PartDamaged
    tokens = np.frombuffer(content, part.dtype, part.tokens)
    ends = np.cumsum(checked_lengths(content[part.lengths_at :], part), dtype=np.int64)
    if part.documents and _digest(np.split(tokens, ends[:-1])) != part.digest:
        raise PartDamaged
    return _crc_file(part, _blocks(content))


def checked_lengths(content: bytes, part: Part) -> np.ndarray:
    """Returns all of a part's lengths from their bytes. Raises PartDamaged unless they add up."""
    if len(content) != part.size - part.lengths_at:
        raise PartDamaged
    lengths = np.frombuffer(content, LENGTH)
    if lengths.sum(dtype=np.int64) != part.tokens:
        raise PartDamaged
    return lengths


class PartReader:
    """Reads ranges of a `.tokens` file, from any thread. A local file stays open."""

    def __init__(self, folder: str, part: Part, crc_file: bytes | None) -> None:
        if crc_file is not None and not _fits(crc_file, part):
            raise PartDamaged
        self.has_checksums = crc_file is not None
        self._checksums = np.frombuffer(crc_file or b"", "<u4")[1:]
        self._path, self._part, self._descriptor = f"{folder}/{part.name}.tokens", part, None
        if not storage.is_remote(folder):
            self._descriptor = os.open(self._path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, stop: int) -> bytes:
        """Returns a range of bytes. Raises PartDamaged unless its blocks match their checksums."""
        if not self.has_checksums:
            raise PartDamaged
        return self.checked(self.read_unchecked(*self._part.whole_blocks(start, stop)), start, stop)

    def checked(self, blocks: bytes, start: int, stop: int) -> bytes:
        """Returns a range of bytes, from the content of its `whole_blocks`, as `read` does."""
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        if list(map(google_crc32c.value, _blocks(blocks))) != self._checksums[first:last].tolist():
            raise PartDamaged
        return blocks[start - first * BLOCK_BYTES : stop - first * BLOCK_BYTES]

    def read_unchecked(self, start: int, stop: int) -> bytes:
        """Returns a range of bytes as they are; fewer if the file ends before `stop`."""
        if self._descriptor is None:
            return storage.read(self._path, start, stop)
        return os.pread(self._descriptor, stop - start, start)


def _digest(documents: Iterable[np.ndarray]) -> int:
    digest = 0
    for document in documents:
        checksum = 0
        for start in range(0, len(document), _TOKENS_AT_A_TIME):
            piece = document[start : start + _TOKENS_AT_A_TIME]
            checksum = zlib.crc32(piece.astype("<i4", copy=False), checksum)
        digest = (digest * _BASE + checksum + 1) % _MODULUS
    return digest


def _pieces(documents: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the documents' tokens end to end, as int32 arrays of a bounded size."""
    waiting, size = [], 0
    for document in documents:
        for start in range(0, len(document), _TOKENS_AT_A_TIME):
            waiting.append(document[start : start + _TOKENS_AT_A_TIME])
            size += len(waiting[-1])
            if size >= _TOKENS_AT_A_TIME:
                yield np.concatenate(waiting, dtype="<i4", casting="unsafe")
                waiting, size = [], 0
    if waiting:
        yield np.concatenate(waiting, dtype="<i4", casting="unsafe")


def _blocks(content: bytes) -> Iterator[bytes]:
    return (content[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES))


def _crc_file(part: Part, blocks: Iterable[bytes]) -> bytes:
    return np.array([part.checksum, *map(google_crc32c.value, blocks)], "<u4").tobytes()


def _fits(crc_file: bytes, part: Part) -> bool:
    """Returns whether the content of a `.crc` file has the size and the start of this part's."""
    first = int.from_bytes(crc_file[:4], "little")
    return len(crc_file) == part.crc_size and first == part.checksum
