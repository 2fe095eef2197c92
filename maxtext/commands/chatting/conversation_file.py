"""Saves and loads a chat's conversation, as a row that `maxtext sft` trains on."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

from maxtext.data.conversations import layouts
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.data.readers import json_text
from maxtext.data.readers.stream import open_stream
from maxtext.errors import UserError, shorten
from maxtext.io import storage

_LARGEST_FILE = 2**28  # Bytes. It is written again whole, so that a failure leaves it as it was.


def save(conversation: Conversation, path: str) -> int:
    """Adds the conversation to a file of "messages" rows, and returns its row's number, from 1.

    If the last row is the start of this conversation, as after an earlier save, it is extended.
    """
    path, row = storage.absolute(path), _row(conversation)
    if not storage.is_remote(path):
        path = os.path.realpath(path)  # Writing would replace a link.
    lines = _lines_of_conversations(path) if storage.exists(path) else []
    if lines and _is_start_of(json.loads(lines[-1]), row):
        lines.pop()
    lines.append(json.dumps(row, ensure_ascii=False).encode())
    with storage.writing(path) as partial:
        Path(partial).write_bytes(b"\n".join(lines) + b"\n")
        if os.path.exists(path):
            shutil.copymode(path, partial)
    return len(lines)


def load(path: str, number: int | None, notes: collections.Counter) -> Conversation:
    """Returns a row of a JSON file, in any layout that `sft` reads; by default the last."""
    if len(files := storage.find(path)) != 1:
        raise UserError(f"{path} matches {len(files)} files, not 1")
    count, line, fields = 0, 0, None
    with open_stream(files[0]) as stream:
        for line, fields in itertools.islice(json_text.values(stream), number):  # noqa: B007
            count += 1
        if count < (number or 1):
            raise UserError(f"{path} has only {count:,} rows" if count else f"{path} has no rows")
        stream.check_text(line, json.dumps(fields, ensure_ascii=False))
        try:
            row = layouts.Row(fields)
            if not any(all(map(row.has, names)) for names in layouts.USUAL_COLUMNS):
                raise ValueError(f'a row needs "messages", and this has {shorten(row.names)}')
            columns = layouts.choose(row, ["messages"], is_usable_text=lambda _: False)
            content = layouts.read(row, columns, False, notes)
        except ValueError as error:
            raise stream.error(line, str(error)) from None
        conversation = content.conversation if isinstance(content, layouts.TextPair) else content
        if not isinstance(conversation, Conversation) or not conversation.messages:
            raise stream.error(line, 'this is not a conversation; give a list of "messages"')
    # Turns that were only context stay so when they are saved.
    messages = [
        dataclasses.replace(own, weight=0) if index in conversation.prompt else own
        for index, own in enumerate(conversation.messages)
    ]
    return Conversation(messages, conversation.tools, conversation.variables)


def _lines_of_conversations(path: str) -> list[bytes]:
    """Returns a file's lines, and refuses one to which a conversation does not belong."""
    if storage.is_folder(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise UserError(f"{path} is a folder, a pipe or a device; name a file")
    if len(content := storage.read(path, 0, _LARGEST_FILE + 1)) > _LARGEST_FILE:
        raise UserError(f"{path} is over {_LARGEST_FILE >> 20} MiB; name another file")
    lines = [line for line in content.split(b"\n") if line.strip()]
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if all(isinstance(json.loads(x.decode("utf-8-sig"))["messages"], list) for x in lines):
            return lines
    raise UserError(f'{path} holds something other than lines of "messages"; name another file')


def _is_start_of(earlier: dict[str, Any], row: dict[str, Any]) -> bool:
    return earlier == row | {"messages": row["messages"][: len(earlier["messages"])]}


def _row(conversation: Conversation) -> dict[str, Any]:
    row: dict[str, Any] = {"messages": list(map(_fields, conversation.messages))}
    if conversation.tools:
        row["tools"] = conversation.tools
    if conversation.variables:
        row["chat_template_kwargs"] = conversation.variables
    return row


def _fields(message: Message) -> dict[str, Any]:
    fields = {"role": message.role, "content": message.content, **message.fields}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [
            call.fields | {"function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.role == "assistant" and message.weight != 1:
        fields["weight"] = message.weight
    return fields
