"""Code that a user has named in a key, such as reward functions or a custom job.

On the command line the key holds the path of a Python file, which is run. From Python it holds
IN_PYTHON, and the caller has passed the objects themselves.
"""

import contextlib
import contextvars
import dataclasses
import inspect
import os
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from maxtext.errors import UserError
from maxtext.io import storage

FAILURES = Exception, SystemExit  # What such code may raise, to be reported as its own fault.
IN_PYTHON = "<python>"
MODULE = "maxtext_user_code"  # The name of a file that has been run starts with this.
_passed = contextvars.ContextVar[Mapping[str, "UserCode"]]("passed")


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The names that a user's code defines.

    Attributes:
      key: The one that named the code, for messages.
      path: Of its file, or IN_PYTHON.
      names: All that it defines or imports.
      own_names: Those of the functions and classes that it defines itself.
      checksum: Of its source. A run records it, so that a change is noticed when it resumes.
    """

    key: str
    path: str
    names: Mapping[str, Any]
    own_names: list[str]
    checksum: int

    def function(self, name: str) -> Callable[..., Any]:
        """Returns one of its functions, or raises UserError."""
        if callable(found := self.names.get(name)):
            return found
        raise UserError(
            f"{self.key}: {self.path} has no function {name[:100]!r}, only "
            f"{', '.join(self.own_names[:20]) or 'other things'}"
        )


def load(key: str, path: str) -> UserCode:
    """Returns the code that a key names. A file is run, and can import the modules beside it."""
    if path == IN_PYTHON:
        if key not in _passed.get({}):
            raise UserError(f"{key}: that code was passed from Python; name a file that holds it")
        return _passed.get()[key]
    path = storage.absolute(path)
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(f"{key}: there is no file {path}")
    source, module = storage.read(path), types.ModuleType(f"{MODULE}_{key}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses and pickle look for it there.
    if not storage.is_remote(path) and (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except FAILURES as error:
        raise UserError(f"{key}: running {path} raised {describe(error)}") from None
    own = [
        name
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", "") == module.__name__
    ]
    return UserCode(key, path, vars(module), own, zlib.crc32(source))


@contextlib.contextmanager
def passed(objects: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Makes `load` find functions and classes, given by key and then by name, at IN_PYTHON."""
    token = _passed.set(
        {
            key: UserCode(key, IN_PYTHON, named, list(named), source_checksum(named.values()))
            for key, named in objects.items()
        }
    )
    try:
        yield
    finally:
        _passed.reset(token)


def source_checksum(objects: Iterable[Any]) -> int:
    """Returns a checksum of the source of functions, and of the methods of classes.

    It does not follow what they call. It goes method by method because Python cannot find the
    source of a whole class in a notebook.
    """
    sources = []
    for own in objects:
        members = vars(own).values() if isinstance(own, type) else [own]
        for function in filter(inspect.isfunction, members):
            with contextlib.suppress(OSError):  # Such as the methods that a dataclass generates.
                sources.append(inspect.getsource(function))
    return zlib.crc32("".join(sources).encode(errors="replace"))


def describe(error: BaseException) -> str:
    """Returns an exception in one line, with the last line of a user's file that it passed."""
    frames = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(MODULE)
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{''.join(frames[-1:])}"
