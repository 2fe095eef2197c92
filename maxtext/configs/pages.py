"""The manual's two pages of keys. `python -m maxtext.configs.pages docs` writes them."""

import sys
from collections.abc import Iterable
from pathlib import Path

from maxtext.configs import help as key_help
from maxtext.configs import loader, maxtext_keys
from maxtext.configs.schema import Config

_KEYS_HEAD = """\
# Keys

This page lists every config option, or [key](glossary.md#key). Set one in a YAML file, or as
`key=value` on the command line. A [row](glossary.md#row) is one sequence of a batch.

The defaults below are those of `maxtext train`, from `base.yml`. The other commands
[change a few](configuring.md#where-a-value-comes-from), and `maxtext COMMAND --help=all` shows
theirs. A key of MaxText's that is not listed here is [ignored or refused](maxtext_keys.md).

This page is generated from the schema, by `python -m maxtext.configs.pages docs`."""
_MAXTEXT_HEAD = """\
# MaxText's keys

This page says what happens here to each config key of MaxText 0.2.4. To look up one key, run
`maxtext --help=KEY`. The page is generated from `maxtext/configs/maxtext_keys.yml`, by
`python -m maxtext.configs.pages docs`.

| Kind | Keys | What happens |
|---|---|---|
| [Acts](#acts) | {acts} | It works as in MaxText, except for [these differences]({differences}) |
| [Unused](#unused) | {unused} | It is ignored, because here it could not change results or lose \
data. Any value is accepted, and the log names the key once |
| [Refused](#refused) | {refused} | This trainer lacks the feature, and ignoring the key would \
change a run's results, safety or memory. The command stops with an error that names the key, \
unless it has the default value of MaxText's training jobs |"""
_ESCAPES = str.maketrans({character: "\\" + character for character in "*<|~"})


def pages() -> dict[str, str]:
    """Returns the text of each page, by its name in docs/."""
    return {"keys.md": _our_keys(), "maxtext_keys.md": _maxtexts_keys()}


def _our_keys() -> str:
    lines, defaults = [_KEYS_HEAD], loader.defaults()
    for group in Config.__bases__:
        lines += ["", f"## {group.__doc__}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key in group.model_fields:
            meaning = key_help.meaning(key).translate(_ESCAPES)
            lines.append(f"| `{key}` | `{key_help.default(key, defaults)}` | {meaning} |")
    return "\n".join(lines) + "\n"


def _maxtexts_keys() -> str:
    table = maxtext_keys.table()
    head = _MAXTEXT_HEAD.format(
        acts=len(table.acts),
        unused=sum(len(group.keys) for group in table.unused),
        refused=sum(len(group.names) for group in table.refused),
        differences="from_maxtext.md#what-differs",
    )
    lines = [head, "", "## Acts", "", "[Keys](keys.md) describes them.", ""]
    lines += ["| Topic | Keys |", "|---|---|"]
    for group in Config.__bases__:
        if keys := [key for key in group.model_fields if key in table.acts]:
            lines.append(_row([group.__doc__ or ""], keys))
    lines += ["", "## Unused", "", "| Unused, as | Keys |", "|---|---|"]
    lines += [_row([group.reason], group.keys) for group in table.unused]
    lines += ["", "## Refused", "", "| This trainer has no | Instead | Keys |", "|---|---|---|"]
    lines += [_row([group.lacks, group.instead], group.names) for group in table.refused]
    return "\n".join(lines) + "\n"


def _row(texts: list[str], keys: Iterable[str]) -> str:
    cells = [*(text.translate(_ESCAPES) for text in texts), ", ".join(f"`{key}`" for key in keys)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for name, text in pages().items():
        Path(sys.argv[1], name).write_text(text)
