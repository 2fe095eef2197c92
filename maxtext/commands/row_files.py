"""Finds input_file, and checks and writes output_file, for `score`, `generate` and `eval`."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage

_PEEK_BYTES, _LARGEST_OBJECT_BYTES = 2**12, 2**28
log = logging.getLogger(__name__)


def find_input(c: Config) -> storage.File:
    """Returns the one file that input_file names."""
    files = storage.find(c.input_file)
    if len(files) != 1:
        raise UserError(f"input_file={c.input_file} matches {len(files)} files, not 1")
    return files[0]


def checked_output(c: Config) -> str:
    """Returns the path of output_file. Call it first, so that no work is lost to a bad one."""
    output = storage.absolute(c.output_file)
    inputs = []
    if c.input_file:
        inputs = [file.path for file in storage.find(c.input_file)]
        inputs.append(storage.absolute(c.input_file))
    if storage.is_folder(output) or any(_is_same_file(output, own) for own in inputs):
        raise UserError(f"output_file={output} is a folder, or the input; name another file")
    if os.path.exists(output) and not os.path.isfile(output):  # Writing would replace it.
        raise UserError(f"output_file={output} is a pipe or a device; name a regular file")
    storage.require_writable(os.path.dirname(output), "output_file")
    return output


def guarded_output(c: Config, is_own: Callable[[Any], bool]) -> str:
    """Returns the path of output_file, and refuses one whose content the user may want to keep.

    The file may be replaced if it is absent or empty, if overwrite_output is set, or if it is
    evidently the command's own earlier output: it is JSON, whole or in lines, and `is_own` accepts
    each of its values.
    """
    output = checked_output(c)
    if not c.overwrite_output and storage.exists(output) and not _holds_only(output, is_own):
        raise occupied(output, "exists, and is not an earlier output of this command")
    return output


def occupied(output: str, cause: str) -> UserError:
    """Returns the error for an output_file that needs overwrite_output=True to be replaced.

    `cause` completes a sentence whose subject is the file, as "is damaged" does.
    """
    return UserError(
        f"output_file={output} {cause}; name another file, or replace it with overwrite_output=True"
    )


def write(output: str, rows: Iterable[dict[str, Any]]) -> None:
    """Writes JSON Lines, whole or not at all. All processes take the rows; process 0 writes."""
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    if jax.process_index() == 0:
        storage.write(output, "".join(lines).encode())
    log.info("Wrote %d rows to %s", len(lines), output)


def _holds_only(output: str, is_own: Callable[[Any], bool]) -> bool:
    with storage.File(output, 0, "").open() as file:
        start = file.read(_PEEK_BYTES).lstrip()
        if start and not start.startswith(b"{"):  # So a large file of another kind is not read.
            return False
        file.seek(0)
        try:
            return all(is_own(json.loads(line)) for line in file if line.strip())
        except (ValueError, RecursionError):
            file.seek(0)
        try:  # One object, over several lines.
            return is_own(json.loads(file.read(_LARGEST_OBJECT_BYTES)))
        except (ValueError, RecursionError):
            return False


def _is_same_file(path: str, other: str) -> bool:
    """Returns whether the paths are equal, or lead to one local file by way of links."""
    are_local = os.path.exists(path) and os.path.exists(other)
    return os.path.samefile(path, other) if are_local else path == other
