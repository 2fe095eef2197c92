"""Turns Python's keyword arguments into a command line, so that both have one meaning."""

import dataclasses
import functools
import json
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maxtext.configs.values import MAX_DEPTH
from maxtext.errors import UserError, shorten
from maxtext.io.user_code import UserCode
from maxtext.jobs.definition import JobDefinition
from maxtext.python_api.fingerprint import fingerprint


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The words of a command line, and the code that was passed in place of a file's path."""

    words: list[str]
    code: list[UserCode]

    @classmethod
    def of(cls, keys: Mapping[str, Any], config_file: Any = None) -> "Arguments":
        """Returns the arguments for an optional YAML file and some keys."""
        keys, code = dict(keys), list[UserCode]()
        if not _is_text(job := keys.get("custom_job")):
            name = _name_of_job(job)
            code.append(UserCode.of_objects("custom_job", {name: job}, fingerprint([job])))
            keys["custom_job"] = f"{code[-1].path}:{name}"
        if not _is_text(rewards := keys.get("reward_functions")):
            keys |= _reward_keys(rewards, keys, code)
        if not _is_text(config_file):
            raise UserError(
                f"config must be the path of a YAML file, not {type(config_file).__name__}. Give "
                "the keys of a dict as keyword arguments, with **"
            )
        file = [] if config_file is None else [_as_a_path(config_file)]
        return cls([*file, *(f"{key}={text}" for key, text in _pairs(keys))], code)


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str | os.PathLike)


def _as_a_path(file: Any) -> str:
    """Returns a path that cannot be taken for `key=value`."""
    path = os.fspath(file)
    return os.path.abspath(path) if "=" in path and os.path.exists(path) else path


def _name_of_job(job: Any) -> str:
    if not (isinstance(job, type) and issubclass(job, JobDefinition)):
        raise UserError(
            "custom_job must be a subclass of maxtext.JobDefinition (the class, and not an "
            f"instance) or the path of a file, not {shorten(job)}"
        )
    return job.__name__


def _reward_keys(rewards: Any, keys: Mapping[str, Any], code: list[UserCode]) -> dict[str, str]:
    """Returns the keys for a function, a list of them, or names in a file. Adds to `code`."""
    rewards = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    if all(isinstance(own, str) for own in rewards):
        return {"reward_functions": ",".join(rewards)}
    if not all(map(callable, rewards)) or keys.get("reward_functions_path"):
        raise UserError(
            "reward_functions must be functions, or else names beside reward_functions_path, not "
            + shorten(rewards)
        )
    named: dict[str, Any] = {}
    for number, function in enumerate(rewards):
        inner = function.func if isinstance(function, functools.partial) else function
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        named[f"{name}_{number}" if name in named else name] = function
    code.append(UserCode.of_objects("reward_functions_path", named, fingerprint(rewards)))
    return {"reward_functions": ",".join(named), "reward_functions_path": code[-1].path}


def _pairs(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each key with its value as text. A dict gives dotted keys, as a map does in YAML."""
    if prefix.count(".") > MAX_DEPTH:
        raise UserError(f"{prefix[:40]}...: keys may nest {MAX_DEPTH} deep")
    for name, value in keys.items():
        if isinstance(value, Mapping) and value:
            yield from _pairs(value, f"{prefix}{name}.")
        elif isinstance(value, Mapping):
            yield f"{prefix}{name}", "{}"
        else:
            yield f"{prefix}{name}", _as_text(f"{prefix}{name}", value)


def _as_text(key: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return f"'{text}'" if text.startswith(("'", '"')) else text  # An argument loses one pair.
    if isinstance(value, numbers.Real | np.bool_):
        return str(value)
    if isinstance(value, list | tuple | range | np.ndarray):
        try:
            return json.dumps(list(value), ensure_ascii=False, default=lambda x: x.tolist())
        except (AttributeError, TypeError, ValueError, RecursionError):
            pass
    raise UserError(
        f"{key} must be text, a path, a number, a boolean, None, or a list of texts or numbers; it "
        f"is a {type(value).__name__}"
    )
