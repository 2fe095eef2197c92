"""The keys, for `--help`. `python -m maxtext.configs.help` prints them as docs/keys.md."""

import json
import textwrap
import typing
from collections.abc import Iterator

from maxtext.configs import loader
from maxtext.configs.schema import Config
from maxtext.models import families

_PAGE_HEAD = """\
# Keys

Every key that acts, with its default in `base.yml`.
`sft` and `distill` [change a few](training.md#where-a-value-comes-from).
This page is made from the schema: `python -m maxtext.configs.help > docs/keys.md`."""


def _groups() -> Iterator[tuple[str | None, list[tuple[str, str, str]]]]:
    """Yields each group's title, and its keys with their defaults and meanings."""
    for group in Config.__bases__:
        defaults = {key: json.dumps(getattr(loader.defaults(), key)) for key in group.model_fields}
        yield group.__doc__, [(key, default, _meaning(key)) for key, default in defaults.items()]


def _meaning(key: str) -> str:
    field = Config.model_fields[key]
    choices = families.names() if key == "decoder_block" else []
    if typing.get_origin(field.annotation) is typing.Literal:
        choices = [choice for choice in typing.get_args(field.annotation) if choice]
    return (
        f"{field.description} One of: {', '.join(choices)}." if choices else field.description or ""
    )


def describe_keys() -> str:
    """Returns every key with its default and its meaning, for a terminal."""
    lines = []
    for title, keys in _groups():
        lines += ["", f"{title}:"]
        for key, default, meaning in keys:
            lines.append(f"  {key}={default}")
            lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def page() -> str:
    """Returns the same as docs/keys.md."""
    lines, markup = [_PAGE_HEAD], str.maketrans({c: "\\" + c for c in "*<|~"})
    for title, keys in _groups():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{key}` | `{x}` | {meaning.translate(markup)} |" for key, x, meaning in keys]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
