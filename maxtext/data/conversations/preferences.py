"""Reads a preference pair in any layout: with or without a prompt; as text, chats or ids."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from maxtext.data.conversations import cells, layouts
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.data.conversations.layouts import Row, TextPair
from maxtext.errors import shorten

# Columns that other trainers give to the model, or let decide the loss.
_BEARING_COLUMNS = (
    *("system", "instruction", "input", "question", "context", "history", "conversations"),
    *("margin", "weight", "images", "ref_chosen_logps", "ref_rejected_logps"),
)


class Ids(NamedTuple):
    """Lists of token ids, not yet checked. With no prompt, each answer starts with it."""

    prompt: Any
    chosen: Any
    rejected: Any


class Texts(NamedTuple):
    """A prompt and its two continuations. No chat template applies."""

    prompt: str
    chosen: str
    rejected: str


class Chats(NamedTuple):
    """A conversation up to the answers, and the whole of it with each."""

    prompt: Conversation
    chosen: Conversation
    rejected: Conversation


Preference = Ids | Texts | Chats


def read(row: Row, columns: Sequence[str], notes: collections.Counter) -> Preference | None:
    """Returns a row's pair; None if it lacks an answer. Raises ValueError for no known layout.

    `columns` are [prompt, chosen, rejected]; or the last two, beside which any "prompt" is read.
    """
    if missing := [name for name in columns if not row.has(name)]:
        raise row.lacks(" or ".join(map(repr, missing)))
    names, prompt = columns[-2:], columns[0] if len(columns) == 3 else "prompt"
    if any(cells.is_missing(row.peek(name)) for name in names):
        return None
    has_prompt = not cells.is_missing(row.peek(prompt))
    if all(layouts.is_ids(row.peek(name)) for name in [*[prompt] * has_prompt, *names]):
        ids = [row.take(name) for name in (prompt, *names)]
        pair: Preference = Ids(ids[0] if has_prompt else None, *ids[1:])
    elif has_prompt or row.peek(prompt):  # White space is a prompt too.
        pair = _explicit(row, prompt, names, notes)
    else:
        pair = _implicit(row, names, notes)
    for name in row.unread(_BEARING_COLUMNS):
        notes[f'rows with a column "{name}", which is left out'] += 1
    return pair


def _explicit(
    row: Row, prompt: str, names: Sequence[str], notes: collections.Counter
) -> Preference:
    is_text = isinstance(row.peek(prompt), str) and not layouts.holds_messages(row.peek(prompt))
    if is_text and all(layouts.holds_messages(row.peek(name)) for name in names):
        chats = [_conversation(row, name, notes) for name in names]
        if all(own.messages[0].role != "assistant" for own in chats):  # They repeat the prompt.
            if not any(row.peek(prompt).strip() in m.content for m in chats[0].messages):
                notes[f'rows whose "{prompt}" is left out, as their chats have another'] += 1
            return _at_the_fork(*chats)
    first, second = (layouts.read(row, [prompt, name], True, notes) for name in names)
    if isinstance(first, TextPair) and isinstance(second, TextPair):
        conversation = first.conversation
        if len(conversation.messages) > 2 or conversation.tools or conversation.variables:
            notes["rows whose system text or tools are left out, as text takes no template"] += 1
        return Texts(first.prompt, first.completion, second.completion)
    if not (isinstance(first, Conversation) and isinstance(second, Conversation)):
        raise _of_two_kinds(names)
    size = first.prompt.stop
    asked = first.messages[first.prompt.start : size]
    if all(own.messages[size:][: len(asked)] == asked for own in (first, second)):
        first, second = (_with(own, own.messages[:size] + own.messages[size + len(asked) :])
                         for own in (first, second))  # fmt: skip
    return _split(first, second, size)


def _implicit(row: Row, names: Sequence[str], notes: collections.Counter) -> Preference:
    first, second = (layouts.read(row, [name], True, notes) for name in names)
    if isinstance(first, Conversation) and isinstance(second, Conversation):
        return _at_the_fork(first, second)
    if not (isinstance(first, str) and isinstance(second, str)):
        raise _of_two_kinds(names)
    # A space belongs to the word that follows it.
    prompt = os.path.commonprefix([first, second]).removesuffix(" ")  # noqa: RUF071
    return Texts(prompt, first[len(prompt) :], second[len(prompt) :])


def _conversation(row: Row, name: str, notes: collections.Counter) -> Conversation:
    content = layouts.read(row, [name], True, notes)
    if not (isinstance(content, Conversation) and content.messages):
        raise ValueError(f'"{name}" must hold text or messages, not {shorten(row.peek(name))}')
    return content


def _at_the_fork(first: Conversation, second: Conversation) -> Chats:
    """Takes the messages that both start with for the prompt, but leaves each an answer."""
    size = len(os.path.commonprefix([_marks(first), _marks(second)]))  # noqa: RUF071
    size = min(size, len(first.messages) - 1, len(second.messages) - 1)
    if size < 1:
        raise ValueError(
            'the two chats start with no common message, so they have no prompt; add a "prompt", '
            "or name its column first in train_data_columns"
        )
    return _split(first, second, size)


def _marks(conversation: Conversation) -> list[str]:
    return list(map(repr, conversation.messages))


def _split(first: Conversation, second: Conversation, size: int) -> Chats:
    for own in first, second:
        if not any(message.role == "assistant" for message in own.messages[size:]):
            raise ValueError("each answer needs a message of the assistant's, after the prompt")
    return Chats(_with(first, first.messages[:size]), first, second)


def _with(conversation: Conversation, messages: list[Message]) -> Conversation:
    return dataclasses.replace(conversation, messages=messages)


def _of_two_kinds(names: Sequence[str]) -> ValueError:
    return ValueError(
        f'"{names[0]}" and "{names[1]}" must be of one kind: both text, both messages, or both '
        "token ids beside a prompt of ids"
    )
