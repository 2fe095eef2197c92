"""Decodes lists and objects that a file holds as text, as a CSV must and other formats often do."""

import ast
import json
import math
import re
import threading
from typing import Any

from maxtext.errors import shorten

MAX_PYTHON_CHARACTERS = 2**22  # Python's parser takes about 100 bytes for each.
_OPENS = re.compile(r"\s*[\[{]")
_PYTHON_OPENS = re.compile(r"""[\s\[{(]+(['"]|True|False|array\()""")
# A quoted text or a closing bracket, and then any white space before a further item. A text need
# not be closed, or each of its escaped quotes would be tried as a start, in quadratic time.
_ITEM_END = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]})])(\s+(?=['"\[{]|array\())?"""
)
_PARSER = threading.Lock()  # In some releases of Python, `ast` fails on several threads.
_NUMPY_LIST = re.compile(r"\s*\[(?:[-+.e\d\s]|True|False)++\]\s*")


def is_missing(value: Any) -> bool:
    """Returns whether a value is one of the ways in which files say "nothing here"."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def decoded(value: Any) -> Any:
    """Returns the list or object that text spells, and any other value as it is.

    The text is JSON, or Python's spelling, which pandas and `datasets` write into a CSV. No code is
    run for that.
    """
    if not isinstance(value, str) or not _OPENS.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return _python_literal(value)


def _python_literal(text: str) -> Any:
    if len(text) > MAX_PYTHON_CHARACTERS:
        return text
    try:
        if _NUMPY_LIST.fullmatch(text):
            return list(map(_numpy_number, text.strip()[1:-1].split()))
        if not _PYTHON_OPENS.match(text):
            return text
        # NumPy puts no commas between an array's items, and Python would join two such texts.
        listed = _ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), text.strip())
        with _PARSER:
            value = ast.literal_eval(_ArraysAsLists().visit(ast.parse(listed, mode="eval")))
        return json.loads(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _numpy_number(text: str) -> float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)


class _ArraysAsLists(ast.NodeTransformer):
    """Replaces NumPy's `array([...], dtype=object)` with its list."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def without_nulls(value: Any) -> Any:
    """Returns a value without the null fields of its objects, at any depth."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def as_list(name: str, value: Any) -> list[Any]:
    """Returns a value that must be a list, with itself and its items decoded.

    One object stands for a list of one, and a missing value for an empty one. Raises ValueError for
    anything else.
    """
    value = decoded(value)
    if is_missing(value) or value == "null":
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise ValueError(f'"{name}" must be a list, or a list as valid JSON, not {shorten(value)}')
    return list(map(decoded, value))
