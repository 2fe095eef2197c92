"""Fingerprints the files of a streamed source, so that a resumed run notices changed data.

A token cache has a digest of its tokens for that. A stream's tokens are not known in advance, so
the names, sizes and versions of its files are used instead.
"""

import base64
import hashlib
import json
import os
import zlib
from typing import Any

import numpy as np

from maxtext.data.streaming import order
from maxtext.data.streaming.pieces import StreamRecipe
from maxtext.errors import UserError
from maxtext.runtime import cluster
from maxtext.runtime.connection import listed

# The fields of the identity that follow from the files' content. The others say where rows are.
CONTENT = "tokens", "files"


class Listing:
    """The checksums of a source's files on process 0. They omit the folder, so that it can move."""

    def __init__(self, name: str, recipe: StreamRecipe) -> None:
        """Every process must call it. Raises UserError if another has other files."""
        self._name, self._files = name, recipe.files
        paths = [file.path for file in recipe.files]
        start = len(os.path.commonprefix(paths).rpartition("/")[0])  # noqa: RUF071
        ends = zip(recipe.files, recipe.end_checksums, strict=True)
        facts = [[file.path[start:], file.size, checksum] for file, checksum in ends]
        if others := cluster.others_that_differ(facts):
            raise UserError(
                f"{listed(others)} and process 0 have different files for {name}; give every host "
                "the same copy"
            )
        # Each host may have its own copy, with its own modification times.
        versions = zip(facts, (file.version for file in recipe.files), strict=True)
        own = np.array([zlib.crc32(json.dumps(pair).encode()) for pair in versions], "<u4")
        self._checksums = np.frombuffer(cluster.broadcast(own.tobytes()), "<u4")
        units = [[file.path[start:] for file in unit] for unit in recipe.units()]
        reading = recipe.reading
        self._units = _digest(
            [order.VERSION, units, reading.column, reading.text_documents, reading.suffix]
        )

    def identity(self) -> dict[str, Any]:
        """Returns a checksum of each file, a digest of their `units`, and one of both."""
        files = base64.b64encode(self._checksums.tobytes()).decode()
        return {"tokens": _digest([files, self._units]), "files": files, "units": self._units}

    def changes(self, files: str) -> str:
        """Says how the files differ from those of an earlier `identity`; nothing if they do not."""
        earlier = np.frombuffer(base64.b64decode(files), "<u4")
        if (new := np.flatnonzero(~np.isin(self._checksums, earlier))).size:
            others = f" (and {new.size - 1:,} more)" if new.size > 1 else ""
            return f"{self._files[new[0]].path}{others} has changed, or is new"
        gone = np.isin(earlier, self._checksums, invert=True).sum()
        return f"{gone:,} of the files of {self._name} have gone" if gone else ""


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
