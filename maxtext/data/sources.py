"""Finds the data files. Every `dataset_type` is resolved to weighted lists of files."""

import dataclasses
import json
import math
import os
import re
import sysconfig
from collections.abc import Sequence

from maxtext.data import saved_datasets
from maxtext.errors import UserError
from maxtext.io import hub, storage

PYTHON_LIBRARY = "{python_library}"  # In a pattern: real text that every Python has.
# What `datasets` and TFDS write beside the data in a folder.
_NOT_DATA = (
    "/README.md",
    "/dataset_info.json",
    "/dataset_dict.json",
    "/features.json",
    "/state.json",
)


@dataclasses.dataclass(frozen=True)
class Source:
    """The files of one component of a mixture, and its weight."""

    name: str  # For messages.
    files: tuple[storage.File, ...]
    weight: float = 1.0


def from_patterns(key: str, value: str, folder: str = "", split: str = "train") -> list[Source]:
    """Returns the sources that the value of a files key names.

    The value is `PATTERN`, several as `PATTERN;PATTERN`, or a mixture as
    `PATTERN,WEIGHT;PATTERN,WEIGHT`, where a colon may stand for the comma. Patterns are relative to
    `folder`, and `key` is for messages. Of a saved data set with several splits, `split` is taken.
    """
    whole = ";" not in value and not re.search(r"[,:][\d.]+$", value)
    if whole or storage.exists(storage.absolute(value)):
        return [Source(value, _find(key, [value], folder, split))]
    parts = [part.strip() for part in value.split(";") if part.strip()]
    matches = [re.fullmatch(r"(.*?)\s*[,:]\s*(-?\d*\.?\d+(?:e-?\d+)?)", part) for part in parts]
    if not any(matches):
        return [Source(value, _find(key, parts, folder, split))]
    sources = []
    for part, match in zip(parts, matches, strict=True):
        if not match or not 0 < float(match[2]) < math.inf:
            raise UserError(f"{key}: {part!r} needs a positive weight, as in 'a*,0.3;b*,0.7'")
        files = _find(key, [match[1]], folder, split)
        sources.append(Source(match[1], files, float(match[2])))
    return sources


def from_folder(key: str, folder: str, split: str) -> list[Source]:
    """Returns a folder's files for one split, as `datasets` would choose them.

    Those are the files with the split in their name, or all of them if none has it.
    """
    files, root = _find(key, [folder], split=split), storage.absolute(folder)
    named = tuple(file for file in files if _names_split(file.path.removeprefix(root), split))
    return [Source(folder, named or files)]


def _names_split(path: str, *splits: str) -> bool:
    return bool(re.search(rf"[\W_\d]({'|'.join(map(re.escape, splits))})[\W_\d]", path))


def joined(sources: Sequence[Source]) -> Source:
    """Returns one source with the files of all, and without their weights."""
    files = tuple(file for source in sources for file in source.files)
    return Source(";".join(source.name for source in sources), files)


def from_tfds(folder: str, name: str, split: str) -> list[Source]:
    """Returns the shards of one split of a prepared TFDS data set.

    `name` is as in `c4/en:3.1.0`. Without a version, the newest is taken.
    """
    name, _, version = name.partition(":")
    root = f"{storage.absolute(folder)}/{name}"
    found = storage.find(f"{root}/{version or '*'}/dataset_info.json")
    if not found:
        raise UserError(
            f"there is no {root}/{version or '*'}/dataset_info.json: dataset_path must be a TFDS "
            "data folder, and dataset_name a data set prepared in it"
        )
    path = max(found, key=lambda f: [int(n) for n in re.findall(r"\d+", f.path[len(root) :])]).path
    try:
        info = json.loads(storage.read(path))
        shards = {entry["name"]: len(entry["shardLengths"]) for entry in info["splits"]}
        prefix = f"{path.rpartition('/')[0]}/{info['name']}-{split}"
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a TFDS description: {error!r}") from None
    if split not in shards:
        raise UserError(
            f"{path} has no split {split!r}, only {list(shards)}; set train_split or eval_split "
            "to one of them, and max_documents to take a part"
        )
    pattern = f"{prefix}.{info.get('fileFormat', 'tfrecord')}-*-of-*"
    files = _find("dataset_path", [pattern])
    if len(files) != shards[split]:
        raise UserError(
            f"{path} lists {shards[split]} files for {pattern}, and there are {len(files)}; "
            "copy the data set again, or name the files with dataset_type=files"
        )
    return [Source(pattern, files)]


def from_hub(
    path: str, name: str, folder: str, pattern: str, split: str, token: str
) -> list[Source]:
    """Returns the files of one split of a data set on the Hugging Face hub."""
    files = hub.dataset_files(path, name, folder, pattern, split, token)
    return [Source(f"{path} ({split})", tuple(files))]


def held_out_files(source: Source) -> list[str]:
    """Returns the paths that are named as a split for evaluation, beside ones named "train"."""
    paths = [file.path for file in source.files]
    start = max(0, os.path.commonprefix(paths).rfind("/"))  # noqa: RUF071
    if not any(_names_split(path[start:], "train") for path in paths):
        return []
    others = [path for path in paths if not _names_split(path[start:], "train")]
    return [path for path in others if _names_split(path[start:], *saved_datasets.HELD_OUT)]


def _find(
    key: str, patterns: Sequence[str], folder: str = "", split: str = "train"
) -> tuple[storage.File, ...]:
    files = []
    for pattern in patterns:
        pattern = os.path.join(folder, pattern).replace(
            PYTHON_LIBRARY, sysconfig.get_path("stdlib")
        )
        found = storage.find(pattern)
        if len(found) > 1:
            found = saved_datasets.select(key, found, split)
            found = [file for file in found if not file.path.endswith(_NOT_DATA)]
        if not found:
            raise UserError(f"{key}: no file matches {storage.absolute(pattern)}; check the path")
        files += found
    return tuple(files)
