"""The rules for which keys conflict, and which have no effect. Each file here covers one topic.

The files are found automatically. Each may define these functions of a `Config`:

- `obstacles` yields a message for each reason to refuse the config. A message names every key
  involved, and the simplest fix. It is not shown if one of those keys was already refused.
- `obstacles_to_a_model`, `obstacles_to_a_step` and `obstacles_to_a_run` do the same, but only
  for commands that reach that `Stage`.
- `idle_keys` returns the keys that have no effect given the others, each with a reason that
  completes "Unused, as ...". The log names those that differ from their defaults.

The file jobs/NAME.py applies only to the job of that name.

A rule reads only the config: no file, network or device, and it does not load JAX. So a run and
`maxtext check` apply the same rules, before anything else.
"""

import enum
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from maxtext.configs.rules import jobs
from maxtext.configs.schema import Config


class Stage(enum.IntEnum):
    """How far a command goes. Each stage includes those before it."""

    DATA = enum.auto()  # It reads data.
    MODEL = enum.auto()  # It builds a model on a mesh.
    STEP = enum.auto()  # It builds a job's training step.
    RUN = enum.auto()  # It trains.


_FUNCTIONS = {
    Stage.RUN: "obstacles_to_a_run",
    Stage.STEP: "obstacles_to_a_step",
    Stage.MODEL: "obstacles_to_a_model",
    Stage.DATA: "obstacles",
}


def obstacles(config: Config, stage: Stage = Stage.RUN, job: str = "") -> list[str]:
    """Returns every reason to refuse the keys, for a command that goes so far with this job."""
    names = [name for needed, name in _FUNCTIONS.items() if needed <= stage]
    own = [f"jobs.{file.name}" for file in pkgutil.iter_modules(jobs.__path__) if file.name == job]
    # A run shows only the first message, so the job's basic rules lead, then missing data or name.
    functions = [*_functions(own, names[::-1]), *_functions(_topics(), names)]
    return [message for find in functions for message in find(config)]


def idle_keys(config: Config) -> dict[str, str]:
    """Returns the keys that cannot act beside the others, each with the reason."""
    functions = _functions(_topics(), ["idle_keys"])
    return {key: why for find in functions for key, why in find(config).items()}


def _topics() -> list[str]:
    return [file.name for file in pkgutil.iter_modules(__path__) if not file.ispkg]


def _functions(files: list[str], names: list[str]) -> Iterator[Callable[[Config], Any]]:
    """Yields the functions with these names, of those files that have them."""
    modules = [importlib.import_module(f"{__name__}.{file}") for file in files]
    for name in names:
        yield from (getattr(module, name) for module in modules if hasattr(module, name))
