"""A checksum of the functions and classes that a user passes from Python.

A file has its bytes for that. An object in a script or a notebook has only what can be found from
it, so this follows it to its source, to the constants that it uses, and to the code that it names
in its own module. Anything mutable is left out, such as a list in which a hook collects losses,
because equal calls must give equal checksums.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from maxtext.models.family import Family

_CONSTANTS = bool, int, float, str, bytes, type(None)


def fingerprint(objects: Iterable[Any]) -> int:
    """Returns a checksum that changes when the code or the constants of these objects do."""
    checksum, waiting, seen = 0, list(objects), dict[int, Any]()
    while waiting:
        if isinstance(value := waiting.pop(), _CONSTANTS):
            checksum = zlib.crc32(ascii(value).encode(), checksum)
        elif id(value) not in seen:
            seen[id(value)] = value  # It must stay alive, or another object could get its id.
            waiting += _parts(value)
    return checksum


def _parts(value: Any) -> Iterator[Any]:
    """Yields what decides an object's behaviour, as far as that is constant."""
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, tuple(value.keywords.items()))
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, Family):
        yield value.decoder
    elif isinstance(value, type | types.FunctionType):
        yield value.__name__
        if value.__module__.partition(".")[0] not in ("maxtext", "builtins", "flax"):
            yield from _of_a_class(value) if isinstance(value, type) else _of_a_function(value)
    elif callable(value) or dataclasses.is_dataclass(value):
        yield from (type(value), tuple(getattr(value, "__dict__", {}).items()))


def _of_a_class(owner: type) -> Iterator[Any]:
    """Goes member by member, as Python cannot find the source of a whole class in a notebook."""
    yield owner.__bases__
    for name, member in vars(owner).items():
        if name in ("__init__", "__call__") or not name.startswith("__"):
            is_families = name == "families" and isinstance(member, dict)
            yield name, tuple(member.items()) if is_families else member


def _of_a_function(function: types.FunctionType) -> Iterator[Any]:
    with contextlib.suppress(OSError):  # Such as the methods that a dataclass generates.
        yield inspect.getsource(function)
    yield function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name)
        is_own = getattr(value, "__module__", None) == function.__module__
        if is_own or isinstance(value, (*_CONSTANTS, tuple)):
            yield value


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Yields the global variables that code reads, its inner functions included."""
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
