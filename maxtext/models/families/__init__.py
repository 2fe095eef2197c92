"""The model families. The file NAME.py defines `FAMILY`, which `decoder_block=NAME` selects.

A family's file is imported when it is asked for, so listing the names does not load JAX.
"""

import contextlib
import contextvars
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maxtext.models.family import Family

_added = contextvars.ContextVar[Mapping[str, "Family"]]("added")


@contextlib.contextmanager
def added(more: Mapping[str, "Family"]) -> Iterator[None]:
    """Makes a user's families known by name inside the context, and to no other run."""
    token = _added.set(more)
    try:
        yield
    finally:
        _added.reset(token)


def packaged() -> list[str]:
    """Returns the names of the families in this package."""
    files = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name for name in files if not name.startswith("_"))


def names() -> list[str]:
    """Returns the name of every family."""
    return [*packaged(), *_added.get({})]


def get(name: str) -> "Family":
    """Returns the family with one of those names."""
    return _added.get({}).get(name) or importlib.import_module(f"{__name__}.{name}").FAMILY
