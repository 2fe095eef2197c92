"""Renders chat templates. They come with a model, so they run in Jinja's sandbox, within limits.

Steps are counted with `sys.settrace`. While a template renders, that displaces any debugger or
coverage tracer on the same thread, so breakpoints do not fire. The tracer is put back afterwards.
"""

import datetime
import json
import sys
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from maxtext.errors import UserError

MAX_CHARACTERS = 2**26
MAX_STEPS = 2_000_000  # Lines of the compiled template, for one conversation.
# What `strftime_now` gives: Llama 3's default. The real date would change the data every day.
_DATE = datetime.date(2024, 7, 26)


class _Generation(ext.Extension):
    """Accepts and ignores transformers' {% generation %} tag, which marks the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """A sandbox that also refuses `*` and `**` where the result would fill the memory."""

    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right))
        if a * b > MAX_CHARACTERS or (operator == "**" and b > 64):
            _refuse("it makes too large a value")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    """A compiled chat template, with the settings and the globals that transformers gives one."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        names = {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        try:
            self._template = environment.from_string(
                source, names | {"bos_token": bos, "eos_token": eos}
            )
        except (jinja2.TemplateError, RecursionError) as error:
            raise UserError(f"the chat template is not valid Jinja: {error}") from None

    def render(
        self, messages: list[dict[str, Any]], then_assistant: bool, tools: Any = None
    ) -> str:
        """Returns the conversation as text; with `then_assistant`, up to the start of a reply.

        Raises ValueError if the template refuses the conversation, fails, or exceeds a limit.
        """
        steps = 0

        def count(frame: Any, event: str, argument: Any) -> Any:
            nonlocal steps
            if (steps := steps + 1) > MAX_STEPS:
                _refuse(f"it takes over {MAX_STEPS:,} steps")
            return count if frame.f_code.co_filename == "<template>" else None

        pieces, size, before = [], 0, sys.gettrace()
        sys.settrace(count)
        try:
            for piece in self._template.generate(
                messages=messages, add_generation_prompt=then_assistant, tools=tools
            ):
                if (size := size + len(piece)) > MAX_CHARACTERS:
                    _refuse(f"it writes over {MAX_CHARACTERS:,} characters")
                pieces.append(piece)
        except Exception as error:  # A template can raise whatever Python's operators can.
            raise ValueError(f"the chat template failed: {str(error)[:300]}") from None
        finally:
            sys.settrace(before)
        return "".join(pieces)
