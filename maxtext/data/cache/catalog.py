"""Finds the caches in a folder, describes them, and removes them."""

import contextlib
import dataclasses
import os
import re
from concurrent.futures import ThreadPoolExecutor

from maxtext.data.cache import about, index, leases, token_cache, tokenizer_cache, usage
from maxtext.io import storage

_NAME = r"[0-9a-f]{24}"
_PART = r"\d{5,}-\d{5,}\.(tokens|crc|json|piece)"
_MARKS = rf"{re.escape(usage.LOCK_FILE)}|{leases.FOLDER}/\w+_at_\d+"
# Names of files that only we write, so they show that a folder is one of our caches.
_TELLING = re.compile(
    rf"(({index.FOLDER}/)?{_PART}|summaries/v\d+_.*\.npz"
    rf"|{tokenizer_cache.FOLDER}(/tokenizer(_config)?)?\.json"
    rf"|(preparing|mending/\d+)/\d+_of_\d+_stage_\d_at_\d+|{_MARKS})(\.[0-9a-f]{{32}}\.partial)?"
)
# Names of files that we write, but that other programs may use too.
_COMMON = re.compile(
    rf"(({index.FOLDER}/)?manifest|about|\d{{5,}})\.json(\.[0-9a-f]{{32}}\.partial)?"
)
_REQUESTS = 32


@dataclasses.dataclass(frozen=True)
class Entry:
    """One cache.

    Attributes:
      size: of its files, in bytes.
      state: "ready", "unfinished", "damaged" or "streamed". Only a manifest and sizes are checked.
      last_use: as `time.time` gives it; None if it is not known.
    """

    folder: str
    size: int
    state: str
    about: about.About | None
    last_use: float | None
    is_in_use: bool

    @property
    def name(self) -> str:
        """The name of its folder."""
        return os.path.basename(self.folder)


def root_folder(data_cache_dir: str) -> str:
    """Returns the folder of the caches, from that key's value."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return storage.absolute(data_cache_dir or f"{home}/maxtext/data")


def names(root: str) -> list[str]:
    """Returns the names in the root folder that a cache could have, sorted."""
    return sorted(name for name in storage.children(root) if re.fullmatch(_NAME, name))


def entries(root: str) -> list[Entry]:
    """Returns the caches in the root folder, the last used first."""
    with ThreadPoolExecutor(_REQUESTS if storage.is_remote(root) else 1) as requests:
        found = requests.map(entry, (f"{root}/{name}" for name in names(root)))
        return sorted(filter(None, found), key=lambda own: -(own.last_use or 0))


def entry(folder: str) -> Entry | None:
    """Returns the description of a cache, or None if the folder is not one of ours."""
    sizes = _own_files(folder)
    said = about.read(folder) if about.FILE in sizes else None
    if not (said or any(map(_TELLING.fullmatch, sizes)) or _has_manifest(folder, sizes)):
        return None
    used = usage.last_use(folder), usage.is_in_use(folder)
    return Entry(folder, sum(sizes.values()), _state(folder, sizes), said, *used)


def remove(folder: str) -> None:
    """Deletes a cache's files, and no others. Raises UserError if it may be in use.

    What marks other files as finished goes first. So a removal that is cut short leaves an
    unfinished cache, which a run can complete.
    """
    with usage.alone(folder), ThreadPoolExecutor(_REQUESTS) as requests:
        paths = _stored(folder)
        for turn in range(4):
            due = (f"{folder}/{path}" for path in paths if _turn(path) == turn)
            list(requests.map(storage.remove, due))
        for inner, _, _ in list(os.walk(folder, topdown=False))[:-1]:  # None in a bucket.
            with contextlib.suppress(OSError):
                os.rmdir(inner)


def remove_if_empty(folder: str) -> None:
    """Removes a cache in which nothing was stored. Raises UserError if it may be in use."""
    if set(_stored(folder)) <= {about.FILE}:
        remove(folder)


def _stored(folder: str) -> list[str]:
    return [path for path in _own_files(folder) if not re.fullmatch(_MARKS, path)]


def _turn(path: str) -> int:
    """Returns in which round of `remove` a file is deleted, from 0 to 3."""
    if path == about.FILE:
        return 3
    if os.path.basename(path) in ("manifest.json", tokenizer_cache.LISTING):
        return 0
    return 1 if path.endswith(".json") else 2


def _own_files(folder: str) -> dict[str, int]:
    """Returns the size of each file that is named as ours are, by its path in the folder."""
    if storage.is_remote(folder):
        sizes = {file.path: file.size for file in storage.find(folder)}
    else:
        sizes = {}
        for inner, _, files in () if os.path.islink(folder) else os.walk(folder):
            for path in (f"{inner}/{name}" for name in files):
                with contextlib.suppress(FileNotFoundError):  # A writer has renamed it.
                    sizes[path] = os.lstat(path).st_size
    inside = {path.removeprefix(f"{folder}/"): size for path, size in sizes.items()}
    return {p: size for p, size in inside.items() if _TELLING.fullmatch(p) or _COMMON.fullmatch(p)}


def _has_manifest(folder: str, sizes: dict[str, int]) -> bool:
    return "manifest.json" in sizes and token_cache.has_whole_manifest(folder)


def _state(folder: str, sizes: dict[str, int]) -> str:
    if tokenizer_cache.LISTING in sizes:
        return "ready" if tokenizer_cache.is_whole(folder) else "damaged"
    if any(path.endswith(".piece") for path in sizes):
        return "streamed"
    try:
        parts = token_cache.read_manifest(folder)
    except FileNotFoundError:
        return "unfinished"
    except (token_cache.ManifestDamaged, OSError):
        return "damaged"
    return "ready" if all(sizes.get(f"{p.name}.tokens") == p.size for p in parts) else "damaged"
