"""A token cache's index: a few numbers about each record of the source, first a hash of it.

The hash is of the content as it was read, so it is the same under any tokenizer and any length of
rows. The index is itself stored as a token cache, in a folder inside, with one document for
each part. So it has the same checksums, and is mended in the same way.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from maxtext.data.cache.part import Part, describe, write_part

FOLDER = "index_v1"


def folder(cache_folder: str) -> str:
    """Returns the folder of a cache's index."""
    return f"{cache_folder}/{FOLDER}"


def content_hash(content: str | np.ndarray) -> int:
    """Returns a 32-bit hash of text or token ids. It is part of the stored format.

    The kind of line ends, and white space around the text, do not count: file formats differ there.
    """
    if isinstance(content, str):
        data = content.strip().replace("\r\n", "\n").encode(errors="surrogatepass")
    else:
        data = content.astype("<i4", copy=False).tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:4], "little")


def as_documents(numbers: Sequence[int]) -> list[np.ndarray]:
    """Returns the numbers of one part as they are stored."""
    return [np.array(numbers, np.uint32).view(np.int32)]


def write(cache_folder: str, name: str, numbers: Sequence[int]) -> Part:
    """Writes the index of one part, and returns its description."""
    documents = as_documents(numbers)
    write_part(folder(cache_folder), part := describe(name, documents, 0), documents)
    return part
