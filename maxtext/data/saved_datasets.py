"""Finds the files of a folder that `datasets` wrote with `save_to_disk`, by its own index.

Such a folder may also hold other splits, and the `cache-*.arrow` files that `map` leaves.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any

from maxtext.errors import UserError
from maxtext.io import storage

_SPLITS_INDEX, _FILES_INDEX = "dataset_dict.json", "state.json"
HELD_OUT = "validation", "valid", "val", "dev", "eval", "test"
log = logging.getLogger(__name__)


def select(key: str, found: Sequence[storage.File], split: str) -> list[storage.File]:
    """Returns the files of a folder's listing that are data, where it holds saved data sets.

    Of one with several splits, only `split` is taken. For "eval", that is its first split with a
    name such as "validation" or "test". `key` is for messages.
    """
    by_path, files = {file.path: file for file in found}, list(found)
    for folder in _folders_with(_SPLITS_INDEX, found):
        chosen = _choose_split(key, folder, split)
        files = [f for f in files if not _is_in(f, folder) or _is_in(f, f"{folder}/{chosen}")]
        if f"{folder}/{chosen}/{_FILES_INDEX}" not in by_path:
            raise UserError(f"{key}: there is no {folder}/{chosen}/{_FILES_INDEX}; save it again")
    for folder in _folders_with(_FILES_INDEX, files):
        if (names := _listed_files(folder)) is None:
            continue
        if missing := [name for name in names if f"{folder}/{name}" not in by_path]:
            raise UserError(
                f"{key}: {folder}/{_FILES_INDEX} lists {missing[0]}, which is not there; copy or "
                "save the data set again"
            )
        first = next(index for index, file in enumerate(files) if _is_in(file, folder))
        files = [file for file in files if file.path.rpartition("/")[0] != folder]
        files[first:first] = [by_path[f"{folder}/{name}"] for name in names]
    return files


def _is_in(file: storage.File, folder: str) -> bool:
    return file.path.startswith(f"{folder}/")


def _folders_with(name: str, files: Sequence[storage.File]) -> list[str]:
    return [file.path.rpartition("/")[0] for file in files if file.path.endswith(f"/{name}")]


def _read_index(path: str) -> dict[str, Any]:
    try:
        index = json.loads(storage.read(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); save the data set again") from None
    return index if isinstance(index, dict) else {}


def _choose_split(key: str, folder: str, split: str) -> str:
    splits = _read_index(f"{folder}/{_SPLITS_INDEX}").get("splits")
    splits = list(map(str, splits)) if isinstance(splits, list) else []
    wanted = HELD_OUT if split == "eval" else (split,)
    if not (chosen := next((name for name in wanted if name in splits), None)):
        raise UserError(
            f"{key}: {folder} has the splits {splits}, and none named {wanted[0]!r}; name the "
            "folder of the one that you mean"
        )
    log.info(f"{key}: {folder} has the splits {splits}; {chosen!r} is read")
    return chosen


def _listed_files(folder: str) -> list[str] | None:
    """Returns the names in a folder's state.json, or None if that is some other program's file."""
    entries = _read_index(f"{folder}/{_FILES_INDEX}").get("_data_files")
    if not isinstance(entries, list):
        return None
    return [str(entry.get("filename") if isinstance(entry, dict) else entry) for entry in entries]
