"""Reads one message, as OpenAI, transformers and ShareGPT write them."""

import collections
import dataclasses
import json
import math
import re
from typing import Any

from maxtext.data.conversations import cells
from maxtext.data.conversations.conversation import END_THINK, Message, ToolCall
from maxtext.errors import shorten

MAX_MESSAGES = 5000
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_OTHER_SPELLINGS = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "function_call"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, names in _OTHER_SPELLINGS.items() for name in (role, *names)}
_ROLES |= {"system": "system", "developer": "developer", "tool_call": "assistant"}
_CALLING_ROLES = "function_call", "tool_call"  # Their content is the call.
_WEIGHT_FIELDS = "weight", "loss_weight", "train", "training", "trainable", "loss", "step_loss_mask"
_ARGUMENT_FIELDS = "arguments", "parameters", "args", "input"
_TEXT_PARTS = "text", "input_text", "output_text", "refusal"


def looks_like_messages(value: Any) -> bool:
    """Returns whether a value is a list of messages, as such or as text."""
    value = cells.decoded(value)
    items = list(map(cells.decoded, value)) if isinstance(value, list) else []
    return bool(items) and all(
        isinstance(item, dict)
        and ({"role", "content"} <= set(item) or {"from", "value"} <= set(item))
        for item in items
    )


def is_null_filled(value: Any) -> bool:
    """Returns whether these are messages that went through Arrow before they became JSON or CSV.

    Arrow gives each object every key that any has, so even a user's turn has null "tool_calls".
    """
    items = cells.decoded(value)
    return isinstance(items, list) and any(
        isinstance(item, dict) and item.get("role") == "user" and item.get("tool_calls", 0) is None
        for item in items
    )


def read_all(name: str, value: Any, notes: collections.Counter) -> list[Message]:
    """Returns the messages of the column `name`, or raises ValueError."""
    items = cells.as_list(name, value)
    if len(items) == 1 and isinstance(items[0], dict):
        items = _transposed(items[0]) or items
    if len(items) > MAX_MESSAGES:
        raise ValueError(
            f"a conversation may have up to {MAX_MESSAGES:,} messages, not {len(items):,}; split it"
        )
    read: list[Message] = []
    for item in items:
        message = _read(item, notes)
        if read and read[-1].role == "assistant" and _spelling(item) in _CALLING_ROLES:
            message = _joined(read.pop(), message)
        read.append(message)
    return read


def _spelling(message: dict[str, Any]) -> str:
    """Returns a message's role as it is written, in lower case; or "" if it has none."""
    written = message.get("role") or message.get("from")
    return written.strip().lower() if isinstance(written, str) else ""


def _joined(turn: Message, calls: Message) -> Message:
    """Returns one turn of two messages, as ms-swift gives each call a message of its own."""
    return dataclasses.replace(
        turn,
        content=turn.content + calls.content,
        tool_calls=turn.tool_calls + calls.tool_calls,
        reasoning=turn.reasoning + calls.reasoning,
        weight=min(turn.weight, calls.weight),
        fields=turn.fields | calls.fields,
    )


def _transposed(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the messages of {"role": [...], "content": [...]}, which `datasets` may store."""
    roles = columns.get("role", columns.get("from"))
    if not isinstance(roles, list):
        return []
    if not all(isinstance(own, list) and len(own) == len(roles) for own in columns.values()):
        return []
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _read(value: Any, notes: collections.Counter) -> Message:
    fields = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    spelling = _spelling(fields)
    role = _ROLES.get(spelling, fields.pop("role" if "role" in fields else "from", None))
    content = fields.pop("content" if "content" in fields else "value", None)
    if content is None and role == "assistant" and _has_no_content(value):
        content = fields.pop("refusal", "")
    if not spelling or content is None:
        raise ValueError(f'a message needs a "role" and a "content", both text: {shorten(value)}')
    calls = cells.as_list("tool_calls", fields.pop("tool_calls", None))
    calls += cells.as_list("function_call", fields.pop("function_call", None))
    if spelling in _CALLING_ROLES:
        content, calls = _calls_in_content(content)
    if isinstance(content, list):
        content = list(map(_decoded_part, content))
    text, thoughts = _text(role, content)
    given = [_plain(name, fields.pop(name)) for name in REASONING_FIELDS if name in fields]
    reasoning = "".join(dict.fromkeys([*given, thoughts]))
    weight = _weight(role, fields, notes)
    if role == "assistant" and isinstance(content, list):
        weight *= _weight_of_parts(content, notes)
    tool_calls = tuple(_call(call, notes) for call in calls)
    return Message(role, text, tool_calls, reasoning, weight, fields)


def _has_no_content(value: dict[str, Any]) -> bool:
    """Returns whether an assistant's content is really absent, and not under an unknown name."""
    known = {"content", "value", "tool_calls", "function_call", "refusal", *REASONING_FIELDS}
    return bool(value.keys() & known) or value.keys() <= {"role", "from", *_WEIGHT_FIELDS}


def _plain(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f'a message\'s "{name}" must be text, not {shorten(value)}')
    return value


def _text(role: str, content: Any) -> tuple[str, str]:
    """Returns a message's content as text, and the reasoning among its parts."""
    if isinstance(content, str):
        return content, ""
    if type(content) is int:  # As a table's reader gives an answer such as 4.
        return str(content), ""
    parts = content if isinstance(content, list) else [content]
    kinds = [_kind(part) for part in parts]
    if role == "tool" and not (parts and all(kind in _TEXT_PARTS for kind in kinds)):
        return json.dumps(content, ensure_ascii=False, default=str), ""  # A result, as data.
    texts, thoughts = [], []
    for part, kind in zip(parts, kinds, strict=True):
        if isinstance(part, str):
            texts.append(part)
        elif kind in _TEXT_PARTS:
            texts.append(_plain("text", part.get("text", part.get("value", part.get("refusal")))))
        elif kind in REASONING_FIELDS:
            thoughts.append(_plain(kind, part.get(kind, part.get("text"))))
        else:
            raise ValueError(
                f"only text can be trained on, and a message's content has {shorten(part)}; remove "
                'it, or give tool calls in "tool_calls"'
            )
    return "".join(texts), "".join(thoughts)


def _decoded_part(part: Any) -> Any:
    """Returns a part of a message's content, which `datasets` writes into a CSV as JSON text."""
    return decoded if _kind(decoded := cells.decoded(part)) else part


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    return part.get("type", "text" if part.keys() == {"text"} else None)


def _weight(role: str, fields: dict[str, Any], notes: collections.Counter) -> float:
    """Takes the message's weight out of its fields, under any name that a tool has for it."""
    given = {name: fields.pop(name) for name in _WEIGHT_FIELDS if name in fields}
    if "masked" in fields:  # torchtune's.
        masked = fields.pop("masked")
        given["masked"] = not masked if isinstance(masked, int) else masked
    for name, value in given.items():
        if not isinstance(value, int | float) or not 0 <= value < 2**31:
            raise ValueError(
                f'"{name}" must be true, false or a number from 0 up, not {shorten(value)}'
            )
    weight = float(math.prod(given.values()))
    if role == "assistant":
        return weight
    if given and weight:
        notes["messages with a weight that are not the assistant's, and are only context"] += 1
    return 1.0


def _weight_of_parts(parts: list[Any], notes: collections.Counter) -> float:
    """Returns the weight that all parts of an answer have. Axolotl lets each have its own."""
    objects = [cells.without_nulls(part) for part in parts if isinstance(part, dict)]
    weights = {_weight("assistant", fields, notes) for fields in objects}
    if len(weights) > 1:
        raise ValueError(
            'the parts of one answer differ in weight; give such a row as "tokens" and "weights"'
        )
    return max(weights, default=1.0)


def _calls_in_content(content: Any) -> tuple[str, list[Any]]:
    """Returns the text and the calls in ShareGPT's "function_call" turn."""
    if not isinstance(content, str):
        return "", cells.as_list("function_call", content)
    if content.lstrip().startswith(("{", "[")):  # Then any tag is part of an argument.
        return "", cells.as_list("function_call", content)
    reasoning, end, rest = content.rpartition(END_THINK)
    text, *tagged = re.split("</?tool_call>", rest) if "<tool_call>" in rest else ("", rest)
    calls = [call for listed in tagged for call in cells.as_list("function_call", listed)]
    return reasoning + end + text.rstrip(), calls


def _call(value: Any, notes: collections.Counter) -> ToolCall:
    fields = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    function = cells.decoded(fields.pop("function")) if "function" in fields else fields
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'a tool call needs a "name" and its "arguments": {shorten(value)}')
    function = fields if function is fields else dict(function)
    name = function.pop("name")
    arguments = next((function.pop(key) for key in _ARGUMENT_FIELDS if key in function), None)
    if arguments is None and function.keys() - {"id", "type", "index"}:
        notes['tool calls without "arguments", whose other fields may be left out'] += 1
    if isinstance(once := _json_text(arguments), str):  # Some data sets encode them twice.
        arguments = once
    arguments = cells.decoded(arguments)
    if cells.is_missing(arguments):
        arguments = {}
    elif isinstance(arguments, str):
        notes["tool calls whose arguments are not valid JSON, and stay text"] += 1
    return ToolCall(name, arguments, function | fields)


def _json_text(value: Any) -> str | None:
    """Returns the text that a quoted JSON string spells, or None for any other value."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith('"') else None
    except ValueError:
        return None
