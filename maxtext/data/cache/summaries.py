"""Arrays that are computed from all of a token cache's lengths, and stored beside its parts.

They only save time: one that is missing or damaged is computed again.
"""

import io
import zipfile

import numpy as np

from maxtext.io import storage

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]


def path(folder: str, digest: str, name: str) -> str:
    """Returns the path of a summary of the documents with this digest."""
    return f"{folder}/summaries/v{FORMAT_VERSION}_{digest}_{name}.npz"


def write(path: str, arrays: Arrays) -> int:
    """Writes the arrays atomically, with a last one that lists their names. Returns the size."""
    with storage.writing(path) as local, open(local, "wb") as file:
        np.savez(file, **arrays, names=np.array(list(arrays)))  # type: ignore[arg-type]
        return file.tell()


def read(path: str) -> Arrays | None:
    """Returns a summary's arrays, or None if it is not there or is damaged."""
    try:
        content = storage.read(path)
    except FileNotFoundError:
        return None
    try:
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            return None
        with np.load(io.BytesIO(content)) as stored:
            return {name: stored[name] for name in stored["names"].tolist()}
    except Exception:  # Those of zipfile, zlib and NumPy share no base class.
        return None


def remove_all(folder: str) -> None:
    """Deletes the summaries of a cache."""
    for name in storage.children(f"{folder}/summaries"):
        storage.remove(f"{folder}/summaries/{name}")
