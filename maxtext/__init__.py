"""An LLM trainer for JAX. Its public surface is the `maxtext` command, its keys, and `maxtext.api`.

The names of `maxtext.api` are attributes of this package too. They are imported on first use, so
that the command line can answer a mistyped key without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxtext.api import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "Batch",
    "Dense",
    "Hook",
    "JobDefinition",
    "LanguageModel",
    "LayerConfig",
    "LossSums",
    "Objective",
    "Run",
    "UserError",
    "Weight",
    "build_forest",
    "derive_family",
    "token_logprobs",
    "train",
]


def __getattr__(name: str) -> Any:
    # `from maxtext import errors` asks here first, and must not load the API.
    if name in __all__:
        return getattr(importlib.import_module("maxtext.api"), name)
    raise AttributeError(f"module 'maxtext' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
