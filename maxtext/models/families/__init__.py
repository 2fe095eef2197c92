"""The model families. The file NAME.py defines `FAMILY`, which `decoder_block=NAME` selects.

A family's file is imported when it is asked for, so listing the names does not load JAX.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maxtext.models.family import Family

_registered: dict[str, "Family"] = {}


def register(name: str, family: "Family") -> None:
    """Makes a family that is defined outside this package available as `decoder_block=name`."""
    if name in names():
        raise ValueError(f"there is a family named {name!r} already")
    _registered[name] = family


def names() -> list[str]:
    """Returns the name of every family."""
    files = (module.name for module in pkgutil.iter_modules(__path__))
    return [*sorted(name for name in files if not name.startswith("_")), *_registered]


def get(name: str) -> "Family":
    """Returns the family with one of those names."""
    return _registered.get(name) or importlib.import_module(f"{__name__}.{name}").FAMILY
