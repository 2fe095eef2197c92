"""What keys may not be combined, and which keys others make idle. Each file here is one topic.

A file may define two functions of a `Config`:

- `obstacles` yields a message for each reason to refuse the keys, with the nearest way round.
- `idle_keys` returns the keys that cannot act beside the others, each with a reason that completes
  "Unused, as ...". Those that differ from their defaults are named in the log.

A rule reads only the keys: no file, network or device, and it does not load JAX. So a run and
`maxtext check` apply the same rules, before anything else.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from maxtext.configs.schema import Config


def obstacles(config: Config) -> list[str]:
    """Returns every reason to refuse the keys."""
    return [message for find in _functions("obstacles") for message in find(config)]


def idle_keys(config: Config) -> dict[str, str]:
    """Returns the keys that cannot act beside the others, each with the reason."""
    return {key: why for find in _functions("idle_keys") for key, why in find(config).items()}


def _functions(name: str) -> Iterator[Callable[[Config], Any]]:
    for file in pkgutil.iter_modules(__path__):
        if function := getattr(importlib.import_module(f"{__name__}.{file.name}"), name, None):
            yield function
