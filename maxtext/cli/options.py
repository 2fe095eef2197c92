"""For the commands that take options of their own, and no config."""

import os
from collections.abc import Mapping, Sequence

from maxtext.errors import UserError
from maxtext.io import storage


def split(
    arguments: Sequence[str], defaults: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The value of each `option=value`, and the other arguments."""
    options, others = dict(defaults), []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and name in options:
            options[name] = value
        else:
            others.append(argument)
    return options, others


def page_path(value: str) -> str:
    path = storage.absolute(value)
    if storage.is_folder(path) or not path.endswith((".html", ".htm")):
        raise UserError(f"output_file={value} must name a file that ends in .html")
    storage.require_writable(os.path.dirname(path), "output_file")
    return path
