"""Writes a conversation as one chat template wants it.

Templates differ in what they take: a call's arguments as an object or as JSON text, a tool's result
under the role "tool" or another. What a template takes is found by trying it on a small example.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import re
from typing import Any, NamedTuple

from maxtext.data.conversations import cells
from maxtext.data.conversations.conversation import (
    END_THINK,
    THINK,
    Conversation,
    Message,
    ToolCall,
)
from maxtext.data.conversations.messages import REASONING_FIELDS
from maxtext.data.text.templates import Template

_USUAL_ROLES = "system", "user", "assistant", "tool"
_RESULT_ROLES = "tool", "ipython", "observation", "environment"
_THINKING_SWITCHES = "enable_thinking", "thinking"
# A message's field with such a name would change the loss or the text in some other trainer.
_BEARING_FIELD = re.compile("mask|train|loss|weight|label|calls|function|image|audio|video")
_NAME, _ARGUMENT = "trial_tool", "trial_argument"
_TOOL = {
    "name": _NAME,
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {_ARGUMENT: {"type": "string", "description": "A text."}},
        "required": [_ARGUMENT],
    },
}


class _CallStyle(NamedTuple):
    arguments_as_text: bool = False
    blank_as_none: bool = False  # The content of a message that only calls tools.
    nested: bool = True  # The name and the arguments lie under "function".


class Dialect:
    """Formats messages, tool calls and tools in the way that one chat template expects."""

    def __init__(self, template: Template) -> None:
        self.template = template

    def messages(self, messages: list[Message], notes: collections.Counter) -> list[dict[str, Any]]:
        """Returns the messages for the template, and counts the roles that nobody knows."""
        for role in (message.role for message in messages):
            if role not in (*_USUAL_ROLES, "developer") and not self.template.mentions(role):
                notes[
                    f'messages with the unknown role "{role[:40]}", which are not trained on'
                ] += 1
        for name, value in (field for message in messages for field in message.fields.items()):
            is_unread = not (self.template.mentions(name) or cells.is_missing(value))
            if is_unread and _BEARING_FIELD.search(name):
                notes[f'messages with a field "{name[:40]}", which is not read'] += 1
        has_calls = any(message.tool_calls for message in messages)
        style = self._call_style if has_calls else _CallStyle()
        if any(message.inline_reasoning for message in messages) and self._doubles_reasoning_tags:
            messages = list(map(_with_reasoning_apart, messages))
        return [self._message(message, style) for message in messages]

    def render(self, messages: list[Message]) -> str:
        """Returns a trial conversation as text. Raises ValueError if the template refuses it."""
        return self.template.render(self.messages(messages, collections.Counter()), False)

    def variables(self, conversation: Conversation, notes: collections.Counter) -> dict[str, Any]:
        """Returns what the template gets beside the messages, and counts what it does not read."""
        tools, variables = conversation.tools, dict(conversation.variables)
        for name in variables.keys() - self.template.variables:
            notes[f'rows with "{name[:40]}", which the chat template does not read'] += 1
        if tools and any(map(_is_bare, tools)) and self._needs_wrapped_tools:
            tools = [_wrapped(tool) if _is_bare(tool) else tool for tool in tools]
        # Reasoning in a row means a turn that thinks, even where the template's default is not to.
        if any(message.is_trained and message.any_reasoning for message in conversation.messages):
            variables = dict.fromkeys(_THINKING_SWITCHES, True) | variables
        return {"tools": tools} | variables

    def _message(self, message: Message, style: _CallStyle) -> dict[str, Any]:
        written = {"role": self._role(message.role), "content": message.content, **message.fields}
        if message.reasoning:
            written |= dict.fromkeys(self._reasoning_fields, message.reasoning)
        if message.tool_calls:
            written["tool_calls"] = [self._call(call, style) for call in message.tool_calls]
            if style.blank_as_none and not message.content:
                written["content"] = None
        return written

    def _role(self, role: str) -> str:
        if role == "tool":
            return next(filter(self.template.mentions, _RESULT_ROLES), role)
        return "system" if role == "developer" and not self.template.mentions(role) else role

    @functools.cached_property
    def _reasoning_fields(self) -> list[str]:
        return list(filter(self.template.mentions, REASONING_FIELDS))

    def _call(self, call: ToolCall, style: _CallStyle) -> dict[str, Any]:
        arguments = call.arguments
        if style.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": call.name, "arguments": arguments}
        if not style.nested:
            return call.fields | function
        kind = {"type": "function"} if self.template.mentions("type") else {}
        return kind | call.fields | {"function": function}

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        """The first style in which the template writes a call's name, and its arguments rightly."""
        call = ToolCall(_NAME, {_ARGUMENT: "x"}, {"id": "123456789"})
        trial = [Message("user", "Go."), Message("assistant", "", (call,))]
        for nested, as_none, as_text in itertools.product((True, False), *[(False, True)] * 2):
            style = _CallStyle(as_text, as_none, nested)
            with contextlib.suppress(ValueError):
                text = self.template.render([self._message(m, style) for m in trial], False)
                is_python = f"{{'{_ARGUMENT}'" in text  # An object, where text was expected.
                if _NAME in text and _ARGUMENT in text and not is_python:
                    return style
        return _CallStyle()

    @functools.cached_property
    def _doubles_reasoning_tags(self) -> bool:
        """Whether the template writes a <think> block of its own beside one in the content."""
        trial = [Message("user", "Go."), Message("assistant", f"{THINK}Why.{END_THINK}Yes.")]
        with contextlib.suppress(ValueError):
            written = [self._message(message, _CallStyle()) for message in trial]
            reply = self.template.render(written, False).rpartition("Go.")[2]
            return bool(self._reasoning_fields) and reply.count(END_THINK) > 1
        return False

    @functools.cached_property
    def _needs_wrapped_tools(self) -> bool:
        """Whether the template reads only OpenAI's tools, and not ShareGPT's bare functions."""

        def writes(tool: dict[str, Any]) -> bool:
            with contextlib.suppress(ValueError):
                question = [{"role": "user", "content": "Go."}]
                return _ARGUMENT in self.template.render(question, True, {"tools": [tool]})
            return False

        return not writes(_TOOL) and writes(_wrapped(_TOOL))


def _with_reasoning_apart(message: Message) -> Message:
    if message.reasoning or not message.inline_reasoning:
        return message
    return dataclasses.replace(message, content=message.answer, reasoning=message.any_reasoning)


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, dict) and "name" in tool and "function" not in tool


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}
