"""Describes the config keys, for `--help` and for the manual."""

import json
import textwrap
import typing
from collections.abc import Collection

from maxtext.configs.schema import Config
from maxtext.models import families


def default(key: str, defaults: Config) -> str:
    """Returns a key's default, as it could be typed."""
    return json.dumps(getattr(defaults, key))


def meaning(key: str) -> str:
    """Returns a key's description on one line, followed by its choices if it has a fixed set."""
    field = Config.model_fields[key]
    choices = families.names() if key == "decoder_block" else []
    if typing.get_origin(field.annotation) is typing.Literal:
        choices = [choice for choice in typing.get_args(field.annotation) if choice]
    text = " ".join((field.description or "").split())
    return f"{text} One of: {', '.join(choices)}." if choices else text


def describe_key(key: str, defaults: Config) -> str:
    """Returns a key with its default and its meaning, for a terminal."""
    text = textwrap.fill(meaning(key), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"  {key}={default(key, defaults)}\n{text}"


def describe_keys(keys: Collection[str], defaults: Config) -> str:
    """Returns `describe_key` for several keys, under the titles of their groups."""
    lines = []
    for group in Config.__bases__:
        if shown := [describe_key(key, defaults) for key in group.model_fields if key in keys]:
            lines += ["", f"{group.__doc__}:", *shown]
    return "\n".join(lines)
