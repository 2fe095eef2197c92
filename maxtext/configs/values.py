"""Reads values from YAML files and from arguments.

A scalar stays text until the schema says what type its key has. So `1e-5` is a number,
`run_name: 010` is not, and a value means the same in a file, an argument and a variable.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from maxtext.errors import UserError, shorten

MAX_CHARACTERS = 2**20
MAX_DEPTH = 16
# Aliases can make a small file hold any number of values, and any amount of text.
MAX_VALUES, MAX_EXPANDED_CHARACTERS = 100_000, 4 * MAX_CHARACTERS
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "none", "null", "~")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A key's value before it is typed, and where it was given."""

    value: Any  # Text, or lists and dicts of it.
    origin: str = ""  # Such as "my.yml, line 3"; empty for an argument.

    def located(self, cause: str) -> str:
        """Returns a message that starts with where the value was given."""
        return f"{self.origin}: {cause}" if self.origin else cause

    def error(self, cause: str) -> UserError:
        """Returns an error with that message."""
        return UserError(self.located(cause))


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
    settings: Settings = {}
    for key, setting in _settings(root, "", path, _Budget()):
        if (earlier := settings.setdefault(key, setting)).value != setting.value:
            line = earlier.origin.removeprefix(f"{path}, ")
            raise setting.error(f"{shorten(key)} has another value in {line}; keep one of them")
    return settings


def parse_own_file(path: Path) -> Any:
    """Returns the content of a YAML file of this package, in which every scalar is text."""
    return yaml.load(path.read_bytes(), _LOADER)


def parse_argument(text: str, origin: str) -> Any:
    """Returns the list or map that an argument spells, or else its text."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    return _value(_compose(text, origin), origin, _Budget(), 0)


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
    return UserError(
        f"{path}: a config may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values, of "
        f"{MAX_EXPANDED_CHARACTERS:,} characters in all. An alias counts each time that it is used"
    )


@dataclasses.dataclass
class _Budget:
    """How much more a config may hold, as its aliases are expanded."""

    values: int = MAX_VALUES
    characters: int = MAX_EXPANDED_CHARACTERS

    def spend(self, text: str, origin: str, depth: int) -> None:
        """Counts one value with this text. Raises UserError if that passes a limit."""
        self.values, self.characters = self.values - 1, self.characters - len(text)
        if depth > MAX_DEPTH or min(self.values, self.characters) < 0:
            raise _too_much(origin)


def _pairs(
    node: yaml.MappingNode, origin: str, budget: _Budget, depth: int
) -> list[tuple[yaml.Node, yaml.Node]]:
    """Returns a map's keys and values, with those that YAML's `<<` merges into it.

    The map's own keys win over merged ones, and an earlier merged map wins over a later one.
    """
    pairs, merged = [], list[yaml.Node]()
    for key, value in node.value:
        budget.spend("", origin, depth)
        if key.value != "<<" or key.style:  # In quotes it is an ordinary key.
            pairs.append((key, value))
        else:
            merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
    taken = {key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode)}
    for other in merged:
        budget.spend("", origin, depth)
        if not isinstance(other, yaml.MappingNode):
            raise UserError(f"{origin}: << takes a map, or a list of maps")
        theirs = _pairs(other, origin, budget, depth + 1)
        names = [key.value if isinstance(key, yaml.ScalarNode) else None for key, _ in theirs]
        pairs += [pair for pair, name in zip(theirs, names, strict=True) if name not in taken]
        taken.update(filter(None, names))
    return pairs


def _settings(
    node: yaml.MappingNode, prefix: str, path: str, budget: _Budget
) -> Iterator[tuple[str, Setting]]:
    depth = prefix.count(".")
    for key_node, value in _pairs(node, path, budget, depth):
        origin = f"{path}, line {key_node.start_mark.line + 1}"
        key = f"{prefix}{_value(key_node, origin, budget, depth)}"
        budget.spend(prefix, origin, depth)  # Each key below a long one repeats it.
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from _settings(value, f"{key}.", path, budget)
        else:
            yield key, Setting(_value(value, origin, budget, depth), origin)


def _value(node: yaml.Node, origin: str, budget: _Budget, depth: int) -> Any:
    budget.spend(node.value if isinstance(node, yaml.ScalarNode) else "", origin, depth)
    tag = node.tag[:100]  # An alias repeats its tag too.
    if "python/" in tag or tag.startswith("!"):
        raise UserError(f"{origin}: the YAML tag {tag} is not supported; write a plain value")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, budget, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        result: dict[str, Any] = {}
        for pair in _pairs(node, origin, budget, depth):
            key, value = (_value(x, origin, budget, depth + 1) for x in pair)
            if result.setdefault(str(key), value) != value:
                raise UserError(f"{origin}: {shorten(key)} has two values; keep one of them")
        return result
    if "${" in node.value:
        raise UserError(f"{origin}: ${{...}} is not expanded; write the value, or use M_<KEY>")
    return node.value
