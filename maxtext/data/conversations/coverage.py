"""Checks that a conversation's text is in what the chat template wrote.

A template skips what it does not know, such as a role or a tool call, without a word.
"""

import collections
import json
from collections.abc import Iterable
from typing import Any

from maxtext.data.conversations.conversation import Message


def is_written(text: str, rendered: str) -> bool:
    """Returns whether the text is there: as it is, inside JSON, or with other white space."""
    if (text := text.strip()) in rendered:
        return True
    escaped = (json.dumps(text, ensure_ascii=only)[1:-1] for only in (False, True))
    squeezed = "".join(rendered.split())
    return any("".join(form.split()) in squeezed for form in (text, *escaped))


def has_calls(message: Message, rendered: str) -> bool:
    """Returns whether the name of every tool that the message calls is there."""
    return all(is_written(call.name, rendered) for call in message.tool_calls)


def check_messages(messages: Iterable[Message], rendered: str, notes: collections.Counter) -> None:
    """Counts what is missing of each message.

    Reasoning is expected only in a turn that is trained on, as models do not see their earlier own.
    """
    for message in messages:
        if not is_written(message.answer, rendered):
            notes[f"{message.role[:40]} messages whose text the chat template leaves out"] += 1
        if not has_calls(message, rendered):
            notes["turns whose tool calls the chat template leaves out"] += 1
        if message.is_trained and not is_written(message.any_reasoning, rendered):
            notes["turns whose reasoning the chat template leaves out"] += 1


def check_tools(tools: list[Any] | None, prompt: str, notes: collections.Counter) -> None:
    """Counts a prompt that lacks the name of a tool on offer."""
    functions = (tool.get("function", tool) for tool in tools or [] if isinstance(tool, dict))
    names = (function.get("name") for function in functions if isinstance(function, dict))
    if not all(is_written(name, prompt) for name in names if isinstance(name, str)):
        notes['rows whose "tools" the chat template leaves out'] += 1
