"""The keys, as `--help` lists them."""

import json
import textwrap
import typing

from maxtext.configs import loader
from maxtext.configs.schema import Config


def describe_keys() -> str:
    lines, defaults = [], loader.defaults()
    for group in Config.__bases__:
        lines += ["", f"{group.__doc__}:"]
        for key in group.model_fields:
            field = Config.model_fields[key]
            meaning = field.description or ""
            if typing.get_origin(field.annotation) is typing.Literal:
                meaning += f" One of: {', '.join(filter(None, typing.get_args(field.annotation)))}."
            lines.append(f"  {key}={json.dumps(getattr(defaults, key))}")
            lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
