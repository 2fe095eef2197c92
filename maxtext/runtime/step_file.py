"""Reads and writes the file that compiled_trainstep_file names.

The file has a fixed first line, a line of JSON, and then the program, which is an entry of JAX's
compilation cache. Nothing in the file is ever unpickled.
"""

import dataclasses
import hashlib
import json
import os
from typing import Any

from maxtext.errors import UserError, describe
from maxtext.io import sealed, storage

FORMAT_VERSION = 1
_FIRST_LINE = b"maxtext compiled step\n"
_START_OF_A_PICKLE = b"\x80"


@dataclasses.dataclass(frozen=True)
class StepFile:
    """A compiled step, and what it was compiled from. docs/formats.md has the fields."""

    path: str
    facts: dict[str, str]  # All that the program depends on.
    config: dict[str, Any]  # The job's keys, only to explain a mismatch.
    cache_key: str  # JAX's. Empty if the devices were absent.
    program: bytes = dataclasses.field(repr=False)  # Empty if they were absent GPUs.

    def write(self) -> None:
        """Writes the file atomically."""
        fields = {name: getattr(self, name) for name in ("facts", "config", "cache_key")}
        fields |= {"format_version": FORMAT_VERSION, "sha256": _digest(self.program)}
        header = json.dumps(sealed.seal(fields)).encode()
        storage.write(self.path, b"".join([_FIRST_LINE, header, b"\n", self.program]))


def require_writable(path: str) -> None:
    """Raises UserError unless the file could be written, and makes its folder."""
    if storage.is_folder(path):
        raise UserError(f"compiled_trainstep_file={path} is a folder; name a file")
    storage.require_writable(os.path.dirname(path), "compiled_trainstep_file")


def read(path: str) -> StepFile:
    """Returns the file. Raises UserError if it is missing, damaged or not ours."""
    try:
        if (start := storage.read(path, 0, len(_FIRST_LINE))) == _FIRST_LINE:
            return _parse(path, storage.read(path, len(_FIRST_LINE)))
        cause = "was not written by `maxtext plan`"
        if start.startswith(_START_OF_A_PICKLE):
            cause = "is a pickle, as MaxText writes them. One can run any code, so it is not opened"
    except FileNotFoundError:
        cause = "does not exist"
    except OSError as error:
        cause = f"cannot be read ({describe(error)})"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cause = "is damaged"
    raise UserError(
        f"compiled_trainstep_file={path} {cause}. Write it with `maxtext plan`, or train_compile, "
        "and this run's arguments; or remove the key, and the run compiles its step"
    )


def _parse(path: str, content: bytes) -> StepFile:
    line, _, program = content.partition(b"\n")
    header = json.loads(line)
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise UserError(
            f"compiled_trainstep_file={path} has format version {version}, and this release reads "
            f"up to {FORMAT_VERSION}; write it again with this release's `maxtext plan`"
        )
    fields = sealed.unseal(header, is_required=True)
    if fields["sha256"] != _digest(program):
        raise ValueError("its program is not what was saved")
    return StepFile(
        path, dict(fields["facts"]), dict(fields["config"]), fields["cache_key"], program
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
