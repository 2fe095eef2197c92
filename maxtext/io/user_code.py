"""Code that a user has named in a key, such as reward functions or a custom job.

On the command line the key holds the path of a Python file, which is run. From Python the caller
passes the objects themselves, and the key holds a stand-in for a path, with their checksum.
"""

import contextlib
import contextvars
import dataclasses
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
_STAND_IN, _MODULE = "<python-", "maxtext_user_code"
_passed = contextvars.ContextVar[Mapping[str, "UserCode"]]("passed")
_cleanup = contextvars.ContextVar[contextlib.ExitStack]("cleanup")


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The names that a user's code defines.

    Attributes:
      key: The one that named the code, for messages.
      path: Of its file, or the stand-in for one.
      names: All that it defines or imports.
      own_names: Those of the functions and classes that it defines itself.
      checksum: Of its source. A run records it, so that a change is noticed when it resumes.
    """

    key: str
    path: str
    names: Mapping[str, Any]
    own_names: list[str]
    checksum: int

    @classmethod
    def of_objects(cls, key: str, named: Mapping[str, Any], checksum: int) -> "UserCode":
        """Returns the code for functions or classes that were passed from Python."""
        return cls(key, f"{_STAND_IN}{checksum:08x}>", named, list(named), checksum)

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
    if path.startswith(_STAND_IN):
        if key not in _passed.get({}):
            raise UserError(f"{key}: that code was passed from Python; name a file that holds it")
        return _passed.get()[key]
    path = storage.absolute(path)
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(f"{key}: there is no file {path}")
    source, module = storage.read(path), types.ModuleType(f"{_MODULE}_{key}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses and pickle look for it there.
    if not storage.is_remote(path) and (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)
        if cleanup := _cleanup.get(None):
            cleanup.callback(_forget_imports, folder)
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
def passed(code: Iterable[UserCode]) -> Iterator[None]:
    """Wraps a call from Python. Inside, `load` finds this code at its stand-in for a path.

    At the end, the modules beside any file that was run are forgotten, so that a later call's file
    gets its own.
    """
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_passed.reset, _passed.set({own.key: own for own in code}))
        cleanup.callback(_cleanup.reset, _cleanup.set(cleanup))
        yield


def _forget_imports(folder: str) -> None:
    with contextlib.suppress(ValueError):
        sys.path.remove(folder)
    for name, module in list(sys.modules.items()):
        start = os.path.join(folder, name.partition(".")[0])
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file == f"{start}.py" or file.startswith(start + os.sep):
            del sys.modules[name]


def describe(error: BaseException) -> str:
    """Returns an exception in one line, with the last line of a user's file that it passed."""
    frames = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_MODULE)
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{''.join(frames[-1:])}"
