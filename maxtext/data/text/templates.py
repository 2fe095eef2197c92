"""Renders chat templates, as transformers does."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from jinja2 import ext, meta, nodes, parser

from maxtext.data.text import sandbox
from maxtext.errors import UserError

# What `strftime_now` gives: Llama 3's default. The real date would change the data every day.
_DATE = datetime.date(2024, 7, 26)
_MAX_INDENT = 64


class _Generation(ext.Extension):
    """Accepts and ignores transformers' {% generation %} tag, which marks the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    if indent and (indent if isinstance(indent, int) else len(indent)) > _MAX_INDENT:
        sandbox.refuse("it makes too large a value")
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
    return sandbox.Sandbox.concat([text])  # Which checks its size.


class Template:
    """A compiled chat template, with the settings and the globals that transformers gives one.

    Attributes:
      source: its Jinja.
      variables: the names that it reads from its caller, such as "tools".
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = sandbox.Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": sandbox.refuse, "strftime_now": _DATE.strftime}
        try:
            self._template = environment.from_string(source, {**names, **special_tokens})
            self.variables = meta.find_undeclared_variables(environment.parse(source))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise UserError(f"the chat template is not valid Jinja: {error}") from None
        self.source = source
        self._words = set(re.findall(r"""(?<=['".])\w+""", source))

    def mentions(self, word: str) -> bool:
        """Returns whether the word is quoted or follows a dot, as roles and fields are."""
        return word in self._words

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        then_assistant: bool,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the conversation as text; with `then_assistant`, up to the start of a reply.

        `variables` are such as "tools". Raises ValueError if the template refuses the conversation,
        fails, or exceeds a limit.
        """
        given = {"tools": None, "documents": None, **(variables or {})}
        given |= {"messages": messages, "add_generation_prompt": then_assistant}
        try:
            return sandbox.render(self._template, given)
        except Exception as error:  # A template can raise whatever Python's operators can.
            raise ValueError(f"the chat template failed: {str(error)[:300]}") from None
