"""The SHA-256 of a model's safetensors files, which tells whether they are still the same."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from maxtext.checkpoints.huggingface.contents import weight_files
from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.io import storage
from maxtext.runtime import cluster

_THREADS = 8
_WORDS = 8  # Of 32 bits, in a digest.


def file_digests(folder: Folder) -> dict[str, str]:
    """Returns each file's digest by its name. All processes call it, and share the reading."""
    names = weight_files(folder)
    own = range(jax.process_index(), len(names), jax.process_count())
    words = np.zeros((len(names), _WORDS), np.uint32)
    with ThreadPoolExecutor(_THREADS, "digests") as pool:
        digests = pool.map(lambda index: _digest(folder, names[index]), own)
        for index, digest in zip(own, digests, strict=True):
            words[index] = np.frombuffer(digest, np.uint32)
    words = cluster.gather(*words.ravel()).sum(0, dtype=np.uint32).reshape(words.shape)
    return {name: row.tobytes().hex() for name, row in zip(names, words, strict=True)}


def _digest(folder: Folder, name: str) -> bytes:
    """Returns zeros for a file that is missing, as every process must reach the exchange."""
    if "/" in name or not (path := folder.find(name)):
        return bytes(4 * _WORDS)
    with storage.find(path)[0].open() as content:
        return hashlib.file_digest(content, "sha256").digest()  # type: ignore[call-overload]
