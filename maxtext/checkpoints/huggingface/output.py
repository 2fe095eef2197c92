"""Guards the folder of an export, so that a partial export is never taken for a whole one.

The folder is locked against other exports, and is marked as unfinished while files are written.
"""

import contextlib
import json
import logging
import os
import re
from collections.abc import Collection, Iterator

import jax

from maxtext.checkpoints.huggingface.folder import UNFINISHED
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.runtime import cluster

log = logging.getLogger(__name__)


@contextlib.contextmanager
def reserved(folder: str) -> Iterator[None]:
    """Keeps other exports out of a folder. Every process must call it.

    If the folder is made for that and stays empty, it goes again.

    Raises:
      UserError: if the folder holds any file that is not left from an unfinished export.
    """
    if {file.path for file in storage.find(folder)} - set(_leftovers(folder)):
        raise UserError(f"output_dir={folder} holds files already; name a new folder")
    is_new = not storage.exists(folder)
    cluster.barrier()  # Every host has looked, before anything is written.
    with contextlib.ExitStack() as cleanup:
        if jax.process_index() == 0:
            storage.require_writable(folder, "output_dir")
            if not storage.is_remote(folder):
                _lock(folder, cleanup)
                if is_new:
                    cleanup.callback(_remove_if_empty, folder)
        yield


@contextlib.contextmanager
def writing(folder: str, names: Collection[str]) -> Iterator[None]:
    """Marks a `reserved` folder as unfinished while files of these names are written.

    An error removes them. After a kill the mark remains, and lets the next export remove them.
    """
    if jax.process_index() != 0:
        yield
        return
    if storage.exists(f"{folder}/{UNFINISHED}"):
        log.info("Removing what an unfinished export left in %s", folder)
        _clear(folder)
    try:
        storage.write(f"{folder}/{UNFINISHED}", json.dumps(list(names)).encode())
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            _clear(folder)
        raise
    storage.remove(f"{folder}/{UNFINISHED}")


def _lock(folder: str, cleanup: contextlib.ExitStack) -> None:
    try:
        cleanup.enter_context(storage.exclusive(folder))
    except UserError:
        raise UserError(
            f"another job is writing to output_dir={folder}; stop it, or name a new folder"
        ) from None


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _leftovers(folder: str) -> list[str]:
    """Returns the paths of the files that the folder's mark lists, whole or in part."""
    if not storage.exists(mark := f"{folder}/{UNFINISHED}"):
        return []
    try:
        listed = {f"{folder}/{name}" for name in json.loads(storage.read(mark))}
    except (ValueError, TypeError):
        return []
    paths = [file.path for file in storage.find(folder)]
    return [path for path in paths if re.sub(r"\.\w+\.partial$", "", path) in listed]


def _clear(folder: str) -> None:
    for path in [*_leftovers(folder), f"{folder}/{UNFINISHED}"]:
        storage.remove(path)
