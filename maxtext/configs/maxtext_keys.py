"""Reads maxtext_keys.yml, which says whether each MaxText key works, is ignored or is refused."""

import dataclasses
import difflib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maxtext.configs import values
from maxtext.configs.schema import Config
from maxtext.configs.values import Setting
from maxtext.errors import shorten

FOR_INFERENCE = "they concern only inference"


@dataclasses.dataclass(frozen=True)
class Unused:
    """Keys that cannot change results here. `reason` completes "Unused, as ..."."""

    reason: str
    keys: dict[str, Any]  # With MaxText's defaults.


@dataclasses.dataclass(frozen=True)
class Refused:
    """The keys of a feature that we lack. `lacks` completes "This trainer has no ..."."""

    lacks: str
    instead: str
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # Accepted at these defaults.
    at_any_value: list[str] = dataclasses.field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """All of its keys."""
        return [*self.keys, *self.at_any_value]


@dataclasses.dataclass(frozen=True)
class Table:
    """MaxText's keys, by whether they work here, are ignored, or are refused."""

    acts: list[str]
    unused: list[Unused]
    refused: list[Refused]


@functools.cache
def table() -> Table:
    """Returns the content of maxtext_keys.yml."""
    kinds = values.parse_own_file(Path(__file__).with_suffix(".yml"))
    unused = [Unused(**group) for group in kinds["unused"]]
    return Table(kinds["acts"], unused, [Refused(**group) for group in kinds["refused"]])


@functools.cache
def groups() -> dict[str, Unused | Refused]:
    """Returns the group of each key that does not act."""
    unused = {key: group for group in table().unused for key in group.keys}
    return unused | {key: group for group in table().refused for key in group.names}


def why_unused(key: str) -> str | None:
    """Returns why a key of MaxText's cannot change results here, or None if it could."""
    group = _group(key)
    return group.reason if isinstance(group, Unused) else None


def is_at_default(key: str, value: Any) -> bool:
    """Returns whether a key that does not act is given MaxText's default."""
    if key not in groups() or key not in (defaults := groups()[key].keys):
        return False
    if isinstance(value, str) and not isinstance(defaults[key], str):
        value = values.parse_argument(value, key)
    return values.typed(value) == values.typed(defaults[key])


def require_harmless(key: str, setting: Setting) -> None:
    """Raises UserError for a key outside our schema, unless ignoring it changes nothing."""
    group = _group(key)
    if group is None:
        misspelt = _suggestion(key, [*Config.model_fields, *groups()], cutoff=0.8)
        advice = misspelt or _suggestion(key, Config.model_fields, cutoff=0.6)
        raise setting.error(
            f"unknown key {shorten(key)}; {advice or '`maxtext --help=WORD` finds a key'}"
        )
    if isinstance(group, Unused) or is_at_default(key, setting.value):
        return
    message = (
        f"{key[:100]}={shorten(setting.value)} is a MaxText option, but this trainer has no "
        f"{group.lacks}. Remove it: {group.instead}"
    )
    if key in group.at_any_value and (advice := _suggestion(key, Config.model_fields, cutoff=0.7)):
        message += f". Or {advice}"
    raise setting.error(message)


def _group(key: str) -> Unused | Refused | None:
    """Returns a key's group. An entry of a map, such as vllm_hf_overrides.x, has the map's."""
    return groups().get(key) or groups().get(key.partition(".")[0])


def _suggestion(key: str, known: Iterable[str], cutoff: float) -> str:
    nearest = difflib.get_close_matches(key[:100].lower(), known, n=1, cutoff=cutoff)
    return f"did you mean {nearest[0]}?" if nearest else ""
