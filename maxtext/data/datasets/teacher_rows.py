"""A data set of stored teacher logits, for offline distillation."""

import bisect
import contextlib
import functools
import itertools
import os
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf import message

from maxtext.data import shuffle
from maxtext.data.batch import Batch
from maxtext.data.datasets.teacher_logits import (
    MANIFEST,
    Manifest,
    decode,
    find_parts,
    read_manifest,
)
from maxtext.data.readers.array_record_ranges import RangeReader
from maxtext.data.top_k import TEACHER
from maxtext.errors import UserError
from maxtext.io import storage

_OPEN_FILES = 4
_REQUESTS = 64  # Open at once, to count the rows of MaxText's files in a bucket.
_ADVICE = "delete it, and run `maxtext teacher-logits` again"


class TeacherRows:
    """A data set whose rows are read, with their top-k logits, from `teacher-logits` files.

    The first pass reads the rows as they were written, which is in training's order. Later passes
    shuffle the files, and the rows within each.
    """

    def __init__(
        self,
        pattern: str,
        length: int,
        vocab_size: int,
        tokenizer: str | None,
        epochs: int,
        shuffle_seed: int | None,
    ) -> None:
        self._length, self._vocab_size, self._seed = length, vocab_size, shuffle_seed
        self._lock, self._reader = threading.Lock(), functools.lru_cache(_OPEN_FILES)(_open)
        parts = find_parts(pattern)
        folders = [os.path.dirname(file.path) for file in parts.values()]
        self._folder = folders[0] if parts else storage.absolute(pattern)
        self.manifest = read_manifest(self._folder)
        if self.manifest:
            self.manifest.require_fit(self._folder, vocab_size, tokenizer)
            # Two writers at once may each have made a part, with the same rows.
            parts = {(part, 0): file for (part, _), file in parts.items()}
        self._files = list(parts.values())
        self._sizes = (
            self._sizes_from_manifest(parts, self.manifest)
            if self.manifest
            else _sizes_from_files(parts)
        )
        if not sum(self._sizes):
            raise UserError(
                f"offline_data_dir={pattern} has no rows in teacher_top_k_part_*.array_record "
                "files; write them with `maxtext teacher-logits`"
            )
        self._plan = functools.lru_cache(2)(self._make_plan)
        self._first = self._read(next(i for i, size in enumerate(self._sizes) if size), 0)
        top = self._first.extras[TEACHER]
        if not self.manifest and top.logsumexp is not None:
            raise UserError(f"{self._folder} is incomplete: its {MANIFEST} is missing")
        self.rows_per_pass, self.top_k = sum(self._sizes), top.ids.shape[1]
        per_epoch = self.manifest.rows_per_epoch if self.manifest else self.rows_per_pass
        self.count: float = per_epoch * epochs

    def identity(self) -> dict[str, Any]:
        """Returns what the rows depend on: the manifest or a checksum, and the shuffle's seed."""
        first = zlib.crc32(b"".join(x.tobytes() for x in jax.tree.leaves(self._first)))
        logits = self.manifest.content() if self.manifest else [first, self._sizes]
        return {"teacher_logits": logits, "data_shuffle_seed": self._seed}

    def row(self, index: int) -> list[Batch]:
        """Returns a list of one stored row, whose arrays are [length, ...]."""
        epoch, index = divmod(index, self.rows_per_pass)
        order, starts = self._plan(epoch)
        at = bisect.bisect_right(starts, index) - 1
        file, index = order[at], index - starts[at]
        if epoch and self._seed is not None:
            key = shuffle.make_key(self._seed, epoch, file + 1)
            index = shuffle.permute(index, self._sizes[file], key)
        row = self._read(file, index)
        if jax.tree.map(np.shape, row) != jax.tree.map(np.shape, self._first):
            raise UserError(f"{self._files[file].path} has another top_k or other features")
        return [row]

    def pack(self, rows: Sequence[list[Batch]], length: int, /) -> Batch:
        """Returns the rows as a batch, [len(rows), length, ...]. An empty row becomes padding."""
        empty = jax.tree.map(np.zeros_like, self._first)
        empty = empty.replace(mask=np.arange(1, length + 1, dtype=np.int32))
        filled = (row[0] if row else empty for row in rows)
        return jax.tree.map(lambda *fields: np.stack(fields)[1:], empty, *filled)

    def _make_plan(self, epoch: int) -> tuple[list[int], list[int]]:
        """Returns the files in this pass's order, and the index of each one's first row."""
        order = list(range(len(self._files)))
        if epoch and self._seed is not None:
            order = shuffle.permutation(len(order), shuffle.make_key(self._seed, epoch, 0)).tolist()
        return order, list(itertools.accumulate((self._sizes[i] for i in order), initial=0))

    def _read(self, file: int, index: int) -> Batch:
        path = self._files[file].path
        try:
            with self._lock:
                reader = self._reader(self._files[file])
            with contextlib.nullcontext() if storage.is_remote(path) else self._lock:
                (record,) = reader.read([index])
            return decode(record, self._length, self._vocab_size)
        except KeyError as error:
            cause = f"it has no feature {error}"
        except (ValueError, OverflowError) as error:
            cause = str(error)
        except (RuntimeError, IndexError, message.DecodeError) as error:
            cause = f"it is damaged ({str(error)[:200]}); {_ADVICE}"
        raise UserError(f"offline_data_dir: {path}, record {index + 1}: {cause}")

    def _sizes_from_manifest(
        self, parts: dict[tuple[int, int], Any], manifest: Manifest
    ) -> list[int]:
        """Returns the number of rows in each part, or raises UserError if one is incomplete."""
        numbers = [part for part, _ in parts]
        if numbers != list(manifest.parts[: len(numbers) + 1]):
            raise UserError(
                f"offline_data_dir={self._folder} is incomplete: it has {len(numbers)} of its "
                f"{len(manifest.parts)} parts. Run the same `maxtext teacher-logits` again"
            )
        sizes = [len(manifest.rows_of(part)) for part in numbers]
        for file, size in zip(self._files, sizes, strict=True):
            # In a bucket, counting would take a request for each part, and uploads are atomic.
            if not storage.is_remote(file.path) and _open(file).num_records() != size:
                raise UserError(f"{file.path} is incomplete: it should have {size} rows; {_ADVICE}")
        return sizes


def _sizes_from_files(parts: dict[tuple[int, int], storage.File]) -> list[int]:
    """Returns the number of rows in each of MaxText's files.

    MaxText writes no manifest, but each of its hosts writes every part, so a gap shows.
    """
    numbers, hosts = (range(1 + max((key[i] for key in parts), default=-1)) for i in (0, 1))
    for part, host in itertools.product(numbers, hosts):
        if (part, host) not in parts:
            raise UserError(
                f"offline_data_dir is incomplete: part {part} of host {host} is missing"
            )
    with ThreadPoolExecutor(_REQUESTS) as requests:
        return list(requests.map(lambda file: _open(file).num_records(), parts.values()))


def _open(file: storage.File) -> Any:
    if storage.is_remote(file.path):
        with contextlib.suppress(RuntimeError):
            return RangeReader(file)
    elif (reader := ArrayRecordReader(file.path, "readahead_buffer_size:0")).ok():
        return reader
    raise UserError(f"offline_data_dir: {file.path} is incomplete or damaged; {_ADVICE}")
