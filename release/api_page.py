"""Writes the manual's reference of the Python API from the docstrings.

Run `python -m release.api_page docs` after changing one of them. The tables here say which members
are public: whatever they list must keep working in every later release.
"""

import dataclasses
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from maxtext import api, api_types

PAGE = "api.md"
# The public members of each name, by the title of its section. A function has none.
SECTIONS = {
    "Training and using a model": {
        "train": "",
        "Run": "folder history metrics",
        "LanguageModel": "__init__ path keys score generate export",
        "UserError": "",
    },
    "Your own job": {
        "JobDefinition": "families objective needs_reference optimizer dataset hooks",
        "Objective": "__call__ evaluate",
        "LossSums": "__init__ loss weight metrics with_auxiliary",
        "Hook": "__init__ after_step needs_state",
    },
    "Your own layers": {
        "derive_family": "",
        "LayerConfig": "build multiply_adds",
        "Dense": "__init__ inputs outputs options bias gain",
        "Weight": "__init__ shape axes mean std",
    },
    "Forests and log-probabilities": {
        "build_forest": "",
        "Batch": "tokens positions mask targets weights sources extras row_weights "
        "sequence_lengths by_sequence at_sources replace",
        "token_logprobs": "",
    },
}
TYPES = {
    "Setup": "config tokenizer",
    "Tokenizer": "encode encode_start",
    "Model": "forward",
    "Forward": "output",
    "Frozen": "output",
    "StepContext": "dropout_keys progress",
    "Dataset": "count row pack identity",
    "CompletedStep": "step metrics is_last params",
    "BlockConfig": "mixer feed_forward",
    "Architecture": "",
    "Context": "positions mask is_real",
    "LayerOptions": "",
}
_HEAD = """\
# Python API reference

These names are attributes of `maxtext` and of `maxtext.api`. They keep working in every later
release, with the arguments and members that are listed here. Everything else in the package is
private. [Use it from Python](python.md) and [Extend the trainer](extending.md) show them at work.

This page is generated from the docstrings, by `python -m release.api_page docs`."""
_TYPES_HEAD = """\
## Objects that your code is given

The module `maxtext.api_types` has these classes, for type annotations. You do not make them, except
that a data set of your own must have the members of `Dataset`."""
# A group of keys has its title in the help for a docstring.
_ABOUT = {"Architecture": "The [architecture keys](keys.md) of a run, each as an attribute."}
_PRIVATE_ARGUMENTS = "self", "feature_layers"


def page() -> str:
    """Returns the text of the page."""
    parts = [_HEAD]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        parts += [_entry(name, getattr(api, name), x.split()) for name, x in names.items()]
    parts.append(_TYPES_HEAD)
    parts += [_entry(name, getattr(api_types, name), x.split()) for name, x in TYPES.items()]
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: Any, members: list[str]) -> str:
    """Returns the section of a function, or of a class with these members."""
    if not isinstance(value, type):
        return "\n\n".join([f"### {name}", _signature(name, value), _prose(value)])
    parts = [f"### {name}"]
    if "__init__" in members:
        parts.append(_signature(name, vars(value)["__init__"], members))
    parts.append(_ABOUT.get(name) or _prose(value, members))
    for member in members:
        found = inspect.getattr_static(value, member, None)
        if isinstance(found, property):
            parts += [f"#### {name}.{member}", _prose(found)]
        elif inspect.isfunction(found) and member != "__init__" and not _is_field(value, member):
            parts += [f"#### {name}.{member}", _signature(member, found), _prose(found)]
    return "\n\n".join(parts)


def _is_field(owner: type, name: str) -> bool:
    return dataclasses.is_dataclass(owner) and name in {x.name for x in dataclasses.fields(owner)}


def _signature(name: str, function: Any, public: list[str] | None = None) -> str:
    """Returns a block of code with the public arguments of a function or a class."""
    signature, words, is_positional = inspect.signature(function), list[str](), True
    has_skipped = False
    for own in signature.parameters.values():
        if own.name in _PRIVATE_ARGUMENTS or not (public is None or own.name in public):
            has_skipped |= own.name != "self"
            continue
        if is_positional and (has_skipped or own.kind is own.KEYWORD_ONLY):
            words, is_positional = [*words, "*"], False
        words.append(re.sub(r"<factory>|<function .*>", "...", _short(str(own))))
    result = "" if public else _short(str(signature.replace(parameters=[]))[2:])
    line = f"{name}({', '.join(words)}){result}"
    if len(line) > 100:
        line = "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){result}"])
    return f"```python\n{line}\n```"


def _short(annotation: str) -> str:
    """Returns an annotation without its modules' paths, and with the usual names of long types."""
    text = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", annotation)
    text = re.sub(
        r"(Union\[)?Array(, | \| )ndarray[\w, |]*complex(, NoneType)?\]?", "ArrayLike", text
    )
    text = re.sub(r"(?<=learning_rate: ).*", "optax.Schedule", text)
    return re.sub(r"(?<=: )'(\w+)'|(?<=-> )'(\w+)'", r"\1\2", text)


def _prose(value: Any, public: list[str] | None = None) -> str:
    """Returns a docstring as Markdown. Of a class's attributes it keeps only the public ones."""
    parts = []
    for paragraph in (inspect.getdoc(value) or "").split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title == "Returns":
            parts.append(_wrapped(f"**Returns:** {body}"))
        elif title in ("Args", "Attributes", "Raises"):
            parts += _items(title, body, None if title == "Raises" else public)
        else:
            parts.append(_wrapped(paragraph))
    return "\n\n".join(parts)


def _items(title: str, body: str, public: list[str] | None) -> list[str]:
    """Returns a list for a section of `name: text` entries, or nothing if none is public."""
    entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
    verb = "Raises " if title == "Raises" else ""
    lines = [
        _wrapped(f"- {verb}`{name}`{'' if verb else ':'} {text}", indent="  ")
        for name, text in entries
        if public is None or name.lstrip("*") in public
    ]
    return ["\n".join(lines)] if lines else []


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()), 120, subsequent_indent=indent, break_on_hyphens=False
    )


if __name__ == "__main__":
    Path(sys.argv[1], PAGE).write_text(page())
