"""Parses the arguments of commands that take no config, such as `doctor` and `cache`."""

import math
import os
from collections.abc import Mapping, Sequence

from maxtext.errors import UserError, shorten
from maxtext.io import storage


def help_topic(arguments: Sequence[str]) -> str | None:
    """Returns the WORD of a --help=WORD; "" for a plain --help or -h; else None."""
    for argument in arguments:
        option, _, topic = argument.partition("=")
        if option in ("--help", "-h"):
            return topic
    return None


def asks_for_help(arguments: Sequence[str]) -> bool:
    """Returns whether any argument asks for help."""
    return help_topic(arguments) is not None


def split(
    arguments: Sequence[str], defaults: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Returns the value of each `option=value` or its default, and the other arguments."""
    options, others = dict(defaults), []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and name in options:
            options[name] = value
        else:
            others.append(argument)
    return options, others


def seconds(option: str, value: str) -> float:
    """Returns an option's value as a time. Raises UserError unless it is a positive number."""
    if not (value.replace(".", "", 1).isdecimal() and 0 < float(value) < math.inf):
        raise UserError(f"{option}={shorten(value)} is not a positive number")
    return float(value)


def page_path(value: str) -> str:
    """Returns the absolute path of an HTML page. Raises UserError if it cannot be written."""
    path = storage.absolute(value)
    if storage.is_folder(path) or not path.endswith((".html", ".htm")):
        raise UserError(f"output_file={value} must name a file that ends in .html")
    storage.require_writable(os.path.dirname(path), "output_file")
    return path
