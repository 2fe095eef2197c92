"""Writes and decodes the files of a teacher's top-k logits, for offline distillation.

They have MaxText's layout, with some more features in each record, and a manifest.
"""

import contextlib
import dataclasses
import glob
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from pydantic import PositiveInt, TypeAdapter

from maxtext.data.batch import Batch
from maxtext.data.readers.tf_example import example_class
from maxtext.data.top_k import TAIL_TEMPERATURES, TEACHER, TopK
from maxtext.errors import UserError, as_os_error, shorten
from maxtext.io import sealed, storage

FORMAT_VERSION = 2
MANIFEST = "teacher_logits.json"
_NAME = re.compile(r"teacher_top_k_part_(\d{1,7})_host_(\d{1,5})\.array_record$")
_FEATURES = TopK("top_k_indices", "top_k_logits", "logsumexp", "target_logit", "tail_logsumexp")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The description of a folder of teacher logits.

    It is written before any part. The folder is complete when it has all of `parts`.
    """

    max_target_length: int
    vocab_size: int
    top_k: int
    tokenizer: str | None  # See `Tokenizer.vocabulary_digest`.
    tokenizer_keys: dict[str, Any]  # For a student that names no tokenizer.
    teacher: dict[str, Any]  # The checksum of its weights, and the keys that its logits depend on.
    data: dict[str, Any]
    rows: PositiveInt
    rows_per_epoch: PositiveInt  # `rows` may span several epochs. Less than one counts as one.
    rows_per_part: PositiveInt
    # The digest of each file of the folder's copy of the tokenizer. Version 1 had no copy.
    tokenizer_files: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def parts(self) -> range:
        """The numbers of the parts that a complete folder has."""
        return range(-(-self.rows // self.rows_per_part))

    def rows_of(self, part: int) -> range:
        """Returns the indices of the rows in one part."""
        return range(self.rows)[part * self.rows_per_part :][: self.rows_per_part]

    def content(self) -> dict[str, Any]:
        """Returns the fields that the rows and their logits depend on, in one flat dict."""
        fields = dataclasses.asdict(self)
        del fields["rows_per_part"], fields["tokenizer_keys"], fields["tokenizer_files"]
        teacher = {f"teacher's {key}": value for key, value in fields.pop("teacher").items()}
        return fields | teacher

    def require_fit(self, folder: str, vocab_size: int, tokenizer: str | None) -> None:
        """Raises UserError unless the student has the teacher's tokenizer and vocabulary size."""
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
        """Writes the manifest into the folder."""
        content = sealed.seal({"format_version": FORMAT_VERSION} | dataclasses.asdict(self))
        storage.write(f"{folder}/{MANIFEST}", json.dumps(content, indent=1).encode())


def read_manifest(folder: str) -> Manifest | None:
    """Returns the folder's manifest, or None if it has none, as MaxText's folders do not."""
    if not storage.exists(path := f"{folder}/{MANIFEST}"):
        return None
    try:
        fields = json.loads(storage.read(path))
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; use a later release")
        fields = sealed.unseal(fields, is_required=version >= 2)
        del fields["format_version"]
        return TypeAdapter(Manifest).validate_python(fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({shorten(error, 200)}); restore it") from None


def find_parts(pattern: str) -> dict[tuple[int, int], storage.File]:
    """Returns the part files of a folder or a glob by (part, host), sorted."""
    if storage.is_folder(pattern := storage.absolute(pattern)):
        pattern = glob.escape(pattern) + "/*"  # A folder inside it may be another teacher's.
    named = ((_NAME.search(file.path), file) for file in storage.find(pattern))
    found = [((int(name[1]), int(name[2])), file) for name, file in named if name]
    if len({os.path.dirname(file.path) for _, file in found}) > 1:
        raise UserError(f"offline_data_dir={pattern} matches several folders; name one")
    return dict(sorted(found, key=lambda part: part[0]))


def write_part(folder: str, part: int, host: int, rows: Iterator[Batch]) -> None:
    """Writes one part atomically. Each of `rows` is one row, with arrays of [length, ...]."""
    name = f"teacher_top_k_part_{part:05}_host_{host:03}.array_record"
    with storage.writing(f"{folder}/{name}") as path:
        with _as_os_errors():
            writer = ArrayRecordWriter(path, "group_size:1")
        try:
            for row in rows:
                with _as_os_errors():
                    writer.write(_encode(row))
        finally:
            with _as_os_errors():
                writer.close()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turns ArrayRecord's failure to write, as on a full disk, into an OSError."""
    try:
        yield
    except RuntimeError as error:
        raise as_os_error(error) from None


def _encode(row: Batch) -> bytes:
    is_root, is_leaf = row.positions == 0, row.mask == np.arange(len(row.mask)) + 1
    segments = np.cumsum(is_root) * ~(is_root & is_leaf & (row.weights == 0))
    arrays = dict(zip(_FEATURES, row.extras[TEACHER], strict=True)) | {
        "inputs": row.tokens,
        "inputs_position": row.positions,
        "inputs_segmentation": segments,
        "targets": row.targets,
        "targets_segmentation": segments * (row.weights != 0),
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


def decode(record: bytes, length: int, vocab_size: int) -> Batch:
    """Returns the row in a tf.Example, with arrays of [length] and top-k ones of [length, k].

    Raises ValueError if the row does not fit this run, and KeyError if a feature is missing.
    """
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
    counted = row.weights != 0
    ids = np.concatenate([row.tokens, row.targets[counted], top.ids[counted].ravel()])
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(
            f"token {outside[0]} is outside vocab_size={vocab_size}: it was made for another "
            "tokenizer"
        )
    if not np.isfinite(top.logits[counted].max(1)).all():
        raise ValueError("its logits are not finite on a token that is trained on")
    return row.replace(sources=arrays.get("sources"), extras={TEACHER: top})
