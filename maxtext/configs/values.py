"""Reads values from YAML files and from arguments.

A scalar stays text until the schema says what type its key has. So `1e-5` is a number,
`run_name: 010` is not, and a value means the same in a file, an argument and a variable.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import yaml

from maxtext.errors import UserError

MAX_CHARACTERS = 2**20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # Aliases can make a small file hold any number.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "none", "null", "~")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A key's value before it is typed, and where it was given."""

    value: Any  # Text, or lists and dicts of it.
    origin: str = ""  # Such as "my.yml, line 3"; empty for an argument.

    def error(self, cause: str) -> UserError:
        """Returns an error that starts with where the value was given."""
        return UserError(f"{self.origin}: {cause}" if self.origin else cause)


Settings = dict[str, Setting]


def is_null(value: Any) -> bool:
    """Returns whether a value is empty, or spells null."""
    return value is None or (isinstance(value, str) and value.lower() in _NULLS)


def parse_file(content: bytes, path: str) -> Settings:
    """Returns the settings of a YAML file. Nested maps become dotted keys."""
    root = _compose(content, path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of `key: value`")
    return dict(_settings(root, "", path, itertools.count()))


def parse_argument(text: str, origin: str) -> Any:
    """Returns the list or map that an argument spells, or else its text."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    return _value(_compose(text, origin), origin, itertools.count(), 0)


def typed(value: Any) -> Any:
    """Returns text as the null, boolean or number that it spells, for keys without a schema."""
    if isinstance(value, list):
        return [typed(item) for item in value] or None
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()} or None
    if is_null(value):
        return None
    try:
        return float({"true": 1, "false": 0}.get(value.lower(), value))
    except ValueError:
        return value


def _compose(content: bytes | str, path: str) -> Any:
    if len(content) > MAX_CHARACTERS:
        raise UserError(f"{path} is too large for a config: the limit is {MAX_CHARACTERS:,} bytes")
    try:
        depth = 0
        for event in yaml.parse(content, _LOADER):  # Composing recurses, so look first.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_much(path)
        return yaml.compose(content, _LOADER)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise UserError(f"{place}: this is not valid YAML ({cause})") from None


def _too_much(path: str) -> UserError:
    return UserError(f"{path}: a config may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values")


def _settings(
    node: yaml.MappingNode, prefix: str, path: str, count: Iterator[int]
) -> Iterator[tuple[str, Setting]]:
    for key_node, value in node.value:
        origin = f"{path}, line {key_node.start_mark.line + 1}"
        key = f"{prefix}{_value(key_node, origin, count, key_depth := prefix.count('.'))}"
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from _settings(value, f"{key}.", path, count)
        else:
            yield key, Setting(_value(value, origin, count, key_depth), origin)


def _value(node: yaml.Node, origin: str, count: Iterator[int], depth: int) -> Any:
    if depth > MAX_DEPTH or next(count) > MAX_VALUES:
        raise _too_much(origin)
    if "python/" in node.tag or node.tag.startswith("!"):
        raise UserError(f"{origin}: the YAML tag {node.tag} is not supported; write a plain value")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, count, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        pairs = ([_value(x, origin, count, depth + 1) for x in pair] for pair in node.value)
        return {str(key): value for key, value in pairs}
    if "${" in node.value:
        raise UserError(f"{origin}: ${{...}} is not expanded; write the value, or use M_<KEY>")
    return node.value
