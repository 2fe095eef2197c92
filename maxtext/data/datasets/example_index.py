"""The index of a fine-tuning cache: the hash, layout and lengths of each record.

Skipped records have an entry too, so that the log can say what was left out.
"""

import json
from typing import NamedTuple

import numpy as np

from maxtext.data.cache import index
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.conversations import cells, layouts
from maxtext.data.trees import Forest

# A layout is stored as its place here, so add new ones at the end.
LAYOUTS = "messages", "ShareGPT", "prompt and completion", "Alpaca", "text", "token ids"


class Entry(NamedTuple):
    """The numbers of one record, in their stored order."""

    hash: int
    layout: int
    length: int  # In tokens, before any cut.
    targets: int  # How many of those have weight.
    kept_length: int = 0  # As it is stored. 0 if it is skipped.
    kept_targets: int = 0


ENTRY = np.dtype([(name, "<u4") for name in Entry._fields])


def entry(row: layouts.Row, columns: list[str], content: layouts.Content, item: Forest) -> Entry:
    """Returns the entry of a record that is not kept yet."""
    layout = LAYOUTS.index(_layout(row, columns, content))
    digest = index.content_hash(_essence(content, item))
    return Entry(digest, layout, len(item.tokens), int(np.count_nonzero(item.weights)))


def read(stored: TokenCache) -> np.ndarray:
    """Returns all the entries of an index: ENTRY [records]."""
    numbers = [np.zeros(0, "<u4"), *stored.tokens_by_part()]
    return np.concatenate(numbers, dtype="<u4").view(ENTRY)


def _layout(row: layouts.Row, columns: list[str], content: layouts.Content) -> str:
    if isinstance(content, layouts.TokenIds):
        return "token ids"
    if isinstance(content, str):
        return "text"
    if len(columns) > 1:
        return "Alpaca" if "instruction" in columns else "prompt and completion"
    turns = cells.decoded(row.peek(columns[0]))
    first = cells.decoded(turns[0]) if isinstance(turns, list) and turns else turns
    return "ShareGPT" if isinstance(first, dict) and first.get("from") else "messages"


def _essence(content: layouts.Content, item: Forest) -> str | np.ndarray:
    """Returns what makes two records duplicates, whatever their layouts and other columns."""
    if isinstance(content, layouts.TokenIds):
        return item.tokens
    if isinstance(content, str):
        return content
    conversation = content.conversation if isinstance(content, layouts.TextPair) else content
    turns = [
        [
            message.role,
            *(text.replace("\r\n", "\n") for text in (message.answer, message.any_reasoning)),
            [call.name for call in message.tool_calls],  # Formats differ in how they keep the rest.
        ]
        for message in conversation.messages
    ]
    return json.dumps(turns, default=str)
