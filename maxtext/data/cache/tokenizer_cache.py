"""A cache that holds a trained tokenizer: its files in a folder, then a list of their hashes."""

import hashlib
import json
import re
from collections.abc import Mapping

from maxtext.io import storage

FORMAT_VERSION = 1
FOLDER, LISTING = "trained_tokenizer", "trained_tokenizer.json"
_FILES = "tokenizer.json", "tokenizer_config.json"


def is_trained_tokenizer(path: str) -> bool:
    """Returns whether a path has the form of a tokenizer's in a cache. It looks at no file."""
    return bool(re.search(rf"/[0-9a-f]{{24}}/{FOLDER}$", path))


def write(folder: str, files: Mapping[str, bytes]) -> None:
    """Writes a tokenizer's files into a cache's folder, and marks them as finished."""
    for name in _FILES:
        storage.write(f"{folder}/{FOLDER}/{name}", files[name])
    storage.write(f"{folder}/{LISTING}", _listing(files))


def is_whole(folder: str) -> bool:
    """Returns whether the cache has a finished tokenizer that is not damaged."""
    try:
        listing = storage.read(f"{folder}/{LISTING}")
        return listing == _listing({n: storage.read(f"{folder}/{FOLDER}/{n}") for n in _FILES})
    except FileNotFoundError:
        return False


def _listing(files: Mapping[str, bytes]) -> bytes:
    digests = {name: hashlib.sha256(files[name]).hexdigest() for name in _FILES}
    return json.dumps({"format_version": FORMAT_VERSION, "files": digests}).encode()
