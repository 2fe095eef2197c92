"""Detects a row's layout from its columns, and reads the row's content.

The layouts are messages, ShareGPT, prompt and completion, Alpaca, rendered text, and token ids.
"""

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from maxtext.data.conversations import cells, messages
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.data.readers.stream import loose_name
from maxtext.errors import shorten

# Unless other columns are named, a row has the first of these for which it has values.
USUAL_COLUMNS = [
    *(["messages"], ["prompt", "completion"], ["tokens"], ["conversations"], ["text"]),
    *(["input_ids"], ["instruction", "output"], ["instruction", "response"]),
]
# Columns that other trainers let decide the loss, or give to the model beside the text.
_BEARING_COLUMN = re.compile(
    r"(?!attention_mask).*(weight|mask|loss).*|labels?|kto_tag|chosen|rejected|(image|video|audio)s?"
)
# Columns whose text is meant for the model, unless the row's messages already hold it.
_TEXT_COLUMNS = [
    *("system", "system_prompt", "system_message", "instruction", "input", "context", "history"),
    *("completion", "response", "output", "text", *messages.REASONING_FIELDS),
]
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SHORTENED_IDS = re.compile(r"\[[\d\s]+\.\.\.[\d\s]+\]")


class Row:
    """A record's columns, in any letter case. It remembers which ones were read."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, Mapping):
            raise ValueError(f"expected an object, not {shorten(fields)}")
        self.names, self._fields, self._read = list(fields), fields, set[str | None]([None])
        self._by_loose_name = {loose_name(name): name for name in reversed(self.names)}

    def _find(self, column: str) -> str | None:
        return column if column in self._fields else self._by_loose_name.get(column.casefold())

    def has(self, column: str) -> bool:
        """Returns whether there is such a column, even with no value."""
        return self._find(column) is not None

    def peek(self, column: str) -> Any:
        """Returns a column's value, or None. It does not count as read."""
        return self._fields.get(self._find(column))

    def take(self, column: str) -> Any:
        """Returns a column's value, or None, and marks it as read."""
        self._read.add(self._find(column))
        return self.peek(column)

    def lacks(self, columns: str) -> ValueError:
        """Returns the error for missing columns. `columns` is their names, joined for a message."""
        return ValueError(
            f"there is no column {columns}, only {shorten(self.names, 300)}; name the right ones "
            "in train_data_columns, and for evaluation in eval_data_columns"
        )

    def drop_nulls(self, columns: Sequence[str]) -> None:
        """Removes the null fields from the objects in these columns."""
        found = {self._find(name): cells.decoded(self.peek(name)) for name in columns}
        lists = {name: value for name, value in found.items() if isinstance(value, list)}
        self._fields = {**self._fields, **cells.without_nulls(lists)}

    def unread(self, columns: Sequence[str]) -> dict[str, Any]:
        """Returns those of the columns that have a value and were not read."""
        values = {name: self.peek(name) for name in columns if self._find(name) not in self._read}
        return {name: value for name, value in values.items() if not cells.is_missing(value)}


@dataclasses.dataclass(frozen=True)
class TokenIds:
    """A row that is already tokenised. Other columns may say more about each token."""

    column: str
    ids: list[Any]


@dataclasses.dataclass(frozen=True)
class TextPair:
    """A prompt and its completion as plain text, and the conversation that a template would get."""

    prompt: str
    completion: str
    conversation: Conversation


# Text is a conversation that is already rendered.
Content = Conversation | TextPair | TokenIds | str


def candidates(wanted: Sequence[str]) -> list[list[str]]:
    """Returns the sets of columns that a row may have, given the value of train_data_columns."""
    return [list(wanted), *(USUAL_COLUMNS if list(wanted) in (["messages"], ["text"]) else [])]


def choose(row: Row, wanted: Sequence[str], is_usable_text: Callable[[str], bool]) -> list[str]:
    """Returns the columns that hold the row's content, or raises ValueError.

    A "tokens" or "text" column gives way to a later layout if it holds something else, such as a
    count, or a document for the instruction.
    """
    present = [names for names in candidates(wanted) if all(map(row.has, names))]
    if not present:
        raise row.lacks(" and ".join(map(repr, wanted)))
    filled = [names for names in present if not cells.is_missing(row.peek(names[-1]))]
    if filled[:1] == [["tokens"]] and not is_ids(cells.decoded(row.peek("tokens"))):
        filled = filled[1:]
    others = [names for names in filled if names != ["text"]]
    if others and filled[0] == ["text"] and isinstance(text := row.peek("text"), str):
        is_beside_alpaca = others[0][0] == "instruction" and list(wanted) != ["text"]
        lacks_answer = is_beside_alpaca and str(row.peek(others[0][-1])).strip() not in text
        return others[0] if lacks_answer or not is_usable_text(text) else ["text"]
    return (filled or present)[0]


def is_ids(value: Any) -> bool:
    """Returns whether a value is a list that starts with a token id."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def read(row: Row, columns: Sequence[str], is_named: bool, notes: collections.Counter) -> Content:
    """Returns the content of the chosen columns. Raises ValueError if it is of no known form.

    `is_named` says that the user named them, so that Alpaca's "input" is not added to them.
    """
    if filled := [name for name in columns if messages.is_null_filled(row.peek(name))]:
        row.drop_nulls([*filled, "tools"])
    *prompts, last = values = list(map(row.take, columns))
    if not prompts:
        content = _one_column(row, columns[0], last, notes)
    else:
        system = prompts.pop(0) if len(prompts) == 2 and "system" in columns[0].lower() else None
        if columns[0] == "instruction" and not is_named:
            prompts.append(row.take("input"))
        content = _pair(row, columns, system, prompts, last, notes)
    if not isinstance(content, TokenIds):
        require_unicode([values, content])
    return content


def _one_column(row: Row, column: str, value: Any, notes: collections.Counter) -> Content:
    decoded = cells.decoded(value)
    if is_ids(decoded) and (column != "text" or decoded is value):
        return TokenIds(column, decoded)
    if cells.is_missing(decoded):
        return Conversation([])
    if isinstance(decoded, str) and _SHORTENED_IDS.fullmatch(decoded):
        raise ValueError(f'NumPy shortened "{column}" to {shorten(value)}; save it as Parquet')
    if isinstance(value, str) and not _STARTS_AS_MESSAGES.match(value):
        holds_objects = isinstance(decoded, list) and isinstance(decoded[0], dict)
        is_chat_column = column in ("messages", "conversations") and decoded is not value
        if not (holds_objects or is_chat_column):
            return value
    return _conversation(row, None, messages.read_all(column, decoded, notes))


def _pair(
    row: Row,
    columns: Sequence[str],
    system: Any,
    prompts: list[Any],
    completion: Any,
    notes: collections.Counter,
) -> Content:
    """Returns a prompt, in one part or two, with its completion. Each is text or messages."""
    is_chat = len(prompts) == 1 and holds_messages(prompts[0])
    if is_chat:
        before = messages.read_all(columns[0], prompts[0], notes)
    else:
        names = [*columns[:-1], "input"][system is not None :]
        texts = (_as_text(name, part) for name, part in zip(names, prompts, strict=False))
        before = [Message("user", "\n".join(text for text in texts if text))]
    # After a prompt of text, a completion that looks like messages is an answer in JSON.
    if isinstance(completion, list | dict) or (is_chat and holds_messages(completion)):
        after, is_chat = messages.read_all(columns[-1], completion, notes), True
    else:
        after = [Message("assistant", _as_text(columns[-1], completion))]
    history = _history(row)
    conversation = _conversation(row, system, [*history, *before, *after])
    if is_chat or history:
        end = len(conversation.messages) - len(after)
        return dataclasses.replace(conversation, prompt=range(end - len(before), end))
    return TextPair(before[0].content, after[0].content, conversation)


def holds_messages(value: Any) -> bool:
    """Returns whether a cell is meant as messages, though it may hold them as text."""
    if isinstance(value, str):
        return bool(_STARTS_AS_MESSAGES.match(value)) and messages.looks_like_messages(value)
    return isinstance(value, list | dict) and bool(value)


def _as_text(column: str, value: Any) -> str:
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if cells.is_missing(value):
        return ""
    raise ValueError(f'"{column}" must hold text or a list of messages, not {shorten(value)}')


def _history(row: Row) -> list[Message]:
    """Returns Alpaca's earlier turns, which are trained on too: pairs of a prompt and an answer."""
    pairs = cells.decoded(row.peek("history"))
    if not isinstance(pairs, list) or not all(isinstance(x, list) and len(x) == 2 for x in pairs):
        return []  # It stays unread, and is reported.
    if 2 * len(pairs) > messages.MAX_MESSAGES:
        raise ValueError(f'"history" may have up to {messages.MAX_MESSAGES:,} messages; split it')
    row.take("history")
    return [
        Message(role, _as_text("history", text))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _conversation(row: Row, system: Any, turns: list[Message]) -> Conversation:
    """Returns the messages with what the row's other columns add to them."""
    if turns and turns[0].role not in ("system", "developer"):
        system = row.take("system") if system is None else system
        if not cells.is_missing(system):
            turns = [Message("system", _as_text("system", system)), *turns]
    functions = cells.as_list("functions", row.take("functions"))  # OpenAI's older spelling.
    tools = cells.as_list("tools", row.take("tools"))
    tools += [{"type": "function", "function": function} for function in functions]
    options = cells.decoded(row.take("chat_template_kwargs"))
    if not (cells.is_missing(options) or isinstance(options, dict)):
        raise ValueError(f'"chat_template_kwargs" must be an object, not {shorten(options)}')
    variables = dict(options) if isinstance(options, dict) else {}
    if isinstance(documents := cells.decoded(row.take("documents")), list) and documents:
        variables["documents"] = documents
    return Conversation(turns, list(map(_decoded_tool, tools)) or None, variables)


def _decoded_tool(tool: Any) -> Any:
    """Returns a tool whose function and parameters are objects, where a file has them as text."""
    if not isinstance(tool, dict):
        return tool
    nested = (name for name in ("function", "parameters") if name in tool)
    return tool | {name: _decoded_tool(cells.decoded(tool[name])) for name in nested}


def require_unicode(value: Any) -> None:
    """Raises ValueError if any text in a value could not be tokenised, as UTF-8 cannot hold it."""

    def fields(item: Any) -> Any:
        return vars(item) if dataclasses.is_dataclass(item) else str(item)

    try:
        json.dumps(value, ensure_ascii=False, default=fields).encode()
    except UnicodeEncodeError:
        raise ValueError("this is not valid text; save the file as UTF-8") from None


def note_unread_columns(row: Row, content: Content, notes: collections.Counter) -> None:
    """Counts the columns that were not read, although they seem meant to change the training."""
    unread = row.unread(list(filter(_BEARING_COLUMN.fullmatch, map(loose_name, row.names))))
    conversation = content.conversation if isinstance(content, TextPair) else content
    if isinstance(conversation, Conversation):
        texts = [text for m in conversation.messages for text in (m.content, m.reasoning)]
        for name, value in row.unread(_TEXT_COLUMNS).items():
            is_held = isinstance(value, str) and any(value.strip() in text for text in texts)
            if not (is_held or (name == "text" and _is_rendering(value, conversation))):
                unread[name] = value
    notes.update(f'rows with a column "{name[:40]}", which is left out' for name in unread)


def _is_rendering(text: Any, conversation: Conversation) -> bool:
    """Returns whether a text only repeats a conversation, as that beside Alpaca's columns does."""
    ends = [message.answer for message in conversation.messages[-1:]]
    return isinstance(text, str) and all(end in text for end in ends)
