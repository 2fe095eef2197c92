"""Runs a Python file that the user has named, such as one of reward functions."""

import os
import sys
import traceback
import types
import zlib
from collections.abc import Callable
from typing import Any

from maxtext.errors import UserError
from maxtext.io import storage

FAILURES = Exception, SystemExit  # What such code may raise, to be reported as its own fault.
_MODULE = "maxtext_user_code"


class UserFile:
    """A file that has been run. `key` is the one that names it, for messages.

    As for a script, the modules beside a local file can be imported by it.

    Attributes:
      checksum: of its content.
    """

    def __init__(self, key: str, path: str) -> None:
        self._key, self._path = key, storage.absolute(path)
        if not storage.exists(self._path) or storage.is_folder(self._path):
            raise UserError(f"{key}: there is no file {self._path}")
        source = storage.read(self._path)
        self.checksum = zlib.crc32(source)
        self._module = module = types.ModuleType(f"{_MODULE}_{key}")
        module.__file__ = self._path
        sys.modules[module.__name__] = module  # Dataclasses and pickle look for it there.
        if not storage.is_remote(path) and (folder := os.path.dirname(self._path)) not in sys.path:
            sys.path.append(folder)
        try:
            exec(compile(source, self._path, "exec"), vars(module))
        except FAILURES as error:
            raise UserError(f"{key}: running {self._path} raised {describe(error)}") from None

    def function(self, name: str) -> Callable[..., Any]:
        """Returns one of its functions, or raises UserError."""
        if callable(found := vars(self._module).get(name)):
            return found
        own = [
            other
            for other, value in vars(self._module).items()
            if callable(value) and getattr(value, "__module__", "") == self._module.__name__
        ]
        raise UserError(
            f"{self._key}: {self._path} has no function {name[:100]!r}, only "
            f"{', '.join(own[:20]) or 'other things'}"
        )


def describe(error: BaseException) -> str:
    """Returns an exception in one line, with the last line of a user's file that it passed."""
    frames = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_MODULE)
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{''.join(frames[-1:])}"
