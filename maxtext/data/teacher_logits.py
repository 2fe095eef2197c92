"""A teacher's top k logits in files: MaxText's layout, with more features and a manifest."""

import bisect
import contextlib
import dataclasses
import functools
import glob
import itertools
import json
import os
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from google.protobuf import message

from maxtext import storage
from maxtext.data import shuffle
from maxtext.data.batch import TAIL_TEMPERATURES, Batch, TopK
from maxtext.data.readers.tf_example import example_class
from maxtext.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "teacher_logits.json"
_NAME = re.compile(r"teacher_top_k_part_(\d+)_host_(\d+)\.array_record$")
_FEATURES = TopK("top_k_indices", "top_k_logits", "logsumexp", "target_logit", "tail_logsumexp")
_OPEN_FILES = 4
_AGAIN = "delete it, and run `maxtext teacher-logits` again"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Written before any part. The folder is complete when it has all the parts that follow."""

    max_target_length: int
    vocab_size: int
    top_k: int
    tokenizer: str | None  # See `Tokenizer.meanings`.
    tokenizer_keys: dict[str, Any]  # For a student that names no tokenizer.
    teacher: dict[str, Any]  # The checksum of its weights, and the keys that its logits depend on.
    data: dict[str, Any]
    rows: int
    rows_per_epoch: int  # They may hold several epochs, or a part of one, which then counts as one.
    rows_per_part: int

    @property
    def parts(self) -> range:
        return range(-(-self.rows // self.rows_per_part))

    def rows_of(self, part: int) -> range:
        return range(self.rows)[part * self.rows_per_part :][: self.rows_per_part]

    def content(self) -> dict[str, Any]:
        """All that the rows and their logits depend on."""
        fields = dataclasses.asdict(self)
        del fields["rows_per_part"], fields["tokenizer_keys"]
        teacher = {f"teacher's {key}": value for key, value in fields.pop("teacher").items()}
        return fields | teacher

    def require_fit(self, folder: str, vocab_size: int, tokenizer: str | None) -> None:
        if tokenizer and self.tokenizer and tokenizer != self.tokenizer:
            raise UserError(
                f"offline_data_dir={folder} was made for another tokenizer; give the teacher's "
                "tokenizer_type and tokenizer_path"
            )
        if vocab_size != self.vocab_size:
            raise UserError(
                f"offline_data_dir={folder} was made for vocab_size={self.vocab_size}, and this "
                f"run has {vocab_size}; give the student the teacher's"
            )

    def write(self, folder: str) -> None:
        content = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        storage.write(f"{folder}/{MANIFEST}", json.dumps(content, indent=1).encode())


def read_manifest(folder: str) -> Manifest | None:
    if not storage.exists(path := f"{folder}/{MANIFEST}"):
        return None
    try:
        fields = json.loads(storage.read(path))
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; use a later release")
        manifest = Manifest(**fields)
        if min(manifest.rows, manifest.rows_per_part, manifest.rows_per_epoch) < 1:
            raise ValueError("a count is not positive")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error!r}); restore it from a copy") from None
    return manifest


def find_parts(pattern: str) -> dict[tuple[int, int], storage.File]:
    """By part and host, in order."""
    if storage.is_folder(pattern := storage.absolute(pattern)):
        pattern = glob.escape(pattern) + "/*"  # A folder inside it may be another teacher's.
    named = ((_NAME.search(file.path), file) for file in storage.find(pattern))
    found = [((int(name[1]), int(name[2])), file) for name, file in named if name]
    if len({os.path.dirname(file.path) for _, file in found}) > 1:
        raise UserError(f"offline_data_dir={pattern} matches several folders; name one")
    return dict(sorted(found, key=lambda part: part[0]))


def write_part(folder: str, part: int, host: int, rows: Iterator[Batch]) -> None:
    """Each of `rows` is one row. The file appears only when it is whole."""
    name = f"teacher_top_k_part_{part:05}_host_{host:03}.array_record"
    with (
        storage.writing(f"{folder}/{name}") as path,
        contextlib.closing(ArrayRecordWriter(path, "group_size:1")) as writer,
    ):
        for row in rows:
            writer.write(_encode(row))


def _encode(row: Batch) -> bytes:
    assert row.teacher
    is_root, is_leaf = row.positions == 0, row.mask == np.arange(len(row.mask)) + 1
    segments = np.cumsum(is_root) * ~(is_root & is_leaf & (row.weights == 0))
    arrays = dict(zip(_FEATURES, row.teacher, strict=True)) | {
        "inputs": row.tokens,
        "inputs_position": row.positions,
        "inputs_segmentation": segments,
        "targets": row.targets,
        "targets_segmentation": segments * (row.weights > 0),
        "sequence_hash": np.array([zlib.crc32(row.tokens.tobytes())]),
    }
    if row.sources is not None:  # Segments cannot describe a tree.
        arrays |= {"mask": row.mask, "weights": row.weights, "sources": row.sources}
    example = example_class()()
    for name, array in arrays.items():
        if array is not None:
            feature = example.features.feature.add(key=name).value
            values = feature.float_list if array.dtype.kind == "f" else feature.int64_list
            values.value.extend(array.ravel().tolist())
    return example.SerializeToString()


def _decode(record: bytes, length: int, vocab_size: int) -> Batch:
    """Raises ValueError, or KeyError for a feature that is missing."""
    arrays = {}
    for entry in example_class().FromString(record).features.feature:
        floats, integers = entry.value.float_list.value, entry.value.int64_list.value
        if entry.key != "sequence_hash":
            arrays[entry.key] = np.array(floats or integers, np.float32 if floats else np.int32)
    if len(arrays["inputs"]) != length:
        raise ValueError(
            f"it was made for max_target_length={len(arrays['inputs'])}, and this run has {length}"
        )
    top = TopK(*(arrays[n].reshape(length, -1) if n in arrays else None for n in _FEATURES))
    if "sources" not in arrays:  # Some of MaxText's pipelines pad with -1.
        arrays["weights"] = (arrays["targets_segmentation"] > 0).astype(np.float32)
        ends = np.append(np.flatnonzero(np.diff(arrays["inputs_segmentation"])) + 1, length)
        arrays["mask"] = np.repeat(ends, np.diff(ends, prepend=0)).astype(np.int32)
    names = "inputs", "inputs_position", "mask", "targets", "weights"
    fields: list[Any] = [np.maximum(arrays[name], 0).reshape(length) for name in names]
    row = Batch(*fields)
    if arrays[_FEATURES.ids].shape != arrays[_FEATURES.logits].shape or (
        top.tail is not None and top.tail.shape[1] != len(TAIL_TEMPERATURES)
    ):
        raise ValueError("its features differ in size")
    counted = row.weights > 0
    ids = np.concatenate([row.tokens, row.targets[counted], top.ids[counted].ravel()])
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(
            f"token {outside[0]} is outside vocab_size={vocab_size}: it was made for another "
            "tokenizer"
        )
    if not np.isfinite(top.logits[counted].max(1)).all():
        raise ValueError("its logits are not finite on a token that is trained on")
    return row._replace(sources=arrays.get("sources"), teacher=top)


class TeacherRows:
    """The first pass reads the rows as they were written, which is in training's order. Later ones
    shuffle the files, and the rows of each."""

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
        self._files, folder = list(parts.values()), storage.absolute(pattern)
        self._folder = os.path.dirname(self._files[0].path) if parts else folder
        self.manifest = read_manifest(self._folder)
        if self.manifest:
            self.manifest.require_fit(self._folder, vocab_size, tokenizer)
        self._sizes = self._count_ours(parts, self.manifest) if self.manifest else _count(parts)
        if not sum(self._sizes):
            raise UserError(
                f"offline_data_dir={pattern} has no rows in teacher_top_k_part_*.array_record "
                "files; write them with `maxtext teacher-logits`"
            )
        self._plan = functools.lru_cache(2)(self._make_plan)
        self._first = self._read(next(i for i, size in enumerate(self._sizes) if size), 0)
        assert self._first.teacher
        if not self.manifest and self._first.teacher.logsumexp is not None:
            raise UserError(f"{self._folder} is incomplete: its {MANIFEST} is missing")
        self.rows_per_pass, self.top_k = sum(self._sizes), self._first.teacher.ids.shape[1]
        per_epoch = self.manifest.rows_per_epoch if self.manifest else self.rows_per_pass
        self.count: float = per_epoch * epochs

    def identity(self) -> dict[str, Any]:
        first = zlib.crc32(b"".join(x.tobytes() for x in jax.tree.leaves(self._first)))
        made = self.manifest and self.manifest.content()
        logits = made or [first, [file.size for file in self._files]]
        return {"teacher_logits": logits, "data_shuffle_seed": self._seed}

    def row(self, index: int) -> list[Batch]:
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
        empty = jax.tree.map(np.zeros_like, self._first)
        empty = empty._replace(mask=np.arange(1, length + 1, dtype=np.int32))
        filled = (row[0] if row else empty for row in rows)
        return jax.tree.map(lambda *fields: np.stack(fields)[1:], empty, *filled)

    def _make_plan(self, epoch: int) -> tuple[list[int], list[int]]:
        order = list(range(len(self._files)))
        if epoch and self._seed is not None:
            order = shuffle.permutation(len(order), shuffle.make_key(self._seed, epoch, 0)).tolist()
        return order, list(itertools.accumulate((self._sizes[i] for i in order), initial=0))

    def _read(self, file: int, index: int) -> Batch:
        path = self._files[file].path
        try:
            with self._lock:
                (record,) = self._reader(path).read([index])
            return _decode(record, self._length, self._vocab_size)
        except KeyError as error:
            cause = f"it has no feature {error}"
        except (ValueError, OverflowError) as error:
            cause = str(error)
        except (RuntimeError, IndexError, message.DecodeError) as error:
            cause = f"it is damaged ({str(error)[:200]}); {_AGAIN}"
        raise UserError(f"offline_data_dir: {path}, record {index + 1}: {cause}")

    def _count_ours(self, parts: dict[tuple[int, int], Any], manifest: Manifest) -> list[int]:
        if (numbers := [part for part, _ in parts]) != list(manifest.parts):
            raise UserError(
                f"offline_data_dir={self._folder} is incomplete: it has {len(numbers)} of its "
                f"{len(manifest.parts)} parts. Run the same `maxtext teacher-logits` again"
            )
        sizes = [len(manifest.rows_of(part)) for part in numbers]
        for file, size in zip(self._files, sizes, strict=True):
            # Counting on gs:// would download them all, and an upload there is whole or absent.
            if not storage.is_remote(file.path) and _open(file.path).num_records() != size:
                raise UserError(f"{file.path} is incomplete: it should have {size} rows; {_AGAIN}")
        return sizes


def _count(parts: dict[tuple[int, int], storage.File]) -> list[int]:
    """MaxText writes no manifest, but each of its hosts writes every part."""
    numbers, hosts = (range(1 + max((key[i] for key in parts), default=-1)) for i in (0, 1))
    for part, host in itertools.product(numbers, hosts):
        if (part, host) not in parts:
            raise UserError(
                f"offline_data_dir is incomplete: part {part} of host {host} is missing"
            )
    return [_open(file.path).num_records() for file in parts.values()]


def _open(path: str) -> Any:
    with storage.local_copy(path) as local:  # The reader keeps a deleted copy open.
        reader = ArrayRecordReader(local, "readahead_buffer_size:0")
    if not reader.ok():
        raise UserError(f"offline_data_dir: {path} is incomplete or damaged; {_AGAIN}")
    return reader
