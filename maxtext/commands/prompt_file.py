"""Reads the prompts of `maxtext generate input_file=`, and checks each before any model runs."""

import collections
import json
import logging
from typing import Any

from maxtext.data.conversations import layouts
from maxtext.data.conversations.chat import Chat
from maxtext.data.conversations.conversation import Conversation
from maxtext.data.readers import json_text
from maxtext.data.readers.stream import open_stream
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.jobs.builders.prompts import Prompt
from maxtext.jobs.setup import Setup

_COLUMNS = "prompt", "messages", "tokens"
_EMPTY = "the prompt is empty; fill it in, or remove the row"
# Columns that steer other generators. Here they are only copied, and these do their work.
_SETTINGS = {
    "max_tokens": 'the column "max_new_tokens"',
    "temperature": "the key decode_sampling_temperature",
    "top_k": "the key decode_sampling_top_k",
    "top_p": "the key decode_sampling_nucleus_p",
    "stop": "the key stop_strings",
    "stop_strings": "the key stop_strings",
}
log = logging.getLogger(__name__)


class PromptFile:
    """The rows of a file of prompts, which messages call by its `name`.

    Attributes:
      rows: as the file has them.
      prompts: one for each row.
    """

    def __init__(self, setup: Setup, file: storage.File, name: str = "input_file") -> None:
        self.rows, self.prompts = list[dict[str, Any]](), list[Prompt]()
        self._setup, self._notes = setup, collections.Counter[str]()
        self._chat: Chat | None = None
        self._conversations = 0
        with open_stream(file) as stream:
            for line, fields in json_text.values(stream):
                place = f"{stream.path}, line {line} (row {len(self.rows) + 1})"
                stream.check_text(line, json.dumps(fields, ensure_ascii=False))
                try:
                    row = layouts.Row(fields)
                    prompt = Prompt(place, self._tokens(row), self._limit(row))
                except ValueError as error:
                    raise UserError(f"{place}: {error}") from None
                self._note_settings(row)
                self.rows.append(fields)
                self.prompts.append(prompt)
        if not self.rows:
            raise UserError(f"{name}={file.path} has no rows")
        if setup.config.system_prompt:
            if not self._conversations:
                raise UserError(
                    f"system_prompt needs conversations, and {name} has none; set "
                    'use_chat_template=True for rows of "prompt", or remove the key'
                )
            others = len(self.rows) - self._conversations
            self._notes["rows of plain text or ids, which get no system_prompt"] = others
        for note, count in (+self._notes).items():
            log.warning(f"In {name}, {note}: {count:,}")

    def _tokens(self, row: layouts.Row) -> list[int]:
        given = [name for name in _COLUMNS if row.peek(name) is not None]
        if not given and any(map(row.has, _COLUMNS)):
            raise ValueError(_EMPTY)
        if len(given) != 1:
            raise ValueError(
                'a row must have just one of "prompt", "messages" and "tokens", and this has '
                + shorten(given or row.names)
            )
        column, value = given[0], row.peek(given[0])
        if value in ("", []):
            raise ValueError(_EMPTY)
        if column == "tokens":
            if not isinstance(value, list) or set(map(type, value)) != {int}:
                raise ValueError(f'"tokens" must be a list of ids, not {shorten(value)}')
            return value
        if column == "messages" or isinstance(value, list):
            return self._conversation(row, column)
        if not isinstance(value, str):
            raise ValueError(f'"prompt" must be text or a list of messages, not {shorten(value)}')
        if self._setup.config.use_chat_template:
            columns = {name: row.peek(name) for name in row.names}
            turn = [{"role": "user", "content": value}]
            return self._conversation(layouts.Row(columns | {"messages": turn}), "messages")
        if row.peek("system"):
            self._notes['rows whose "system" is left out, as use_chat_template is off'] += 1
        return self._opened_chat().tokenizer.encode_start(value)

    def _conversation(self, row: layouts.Row, column: str) -> list[int]:
        content = layouts.read(row, [column], True, self._notes)
        if not isinstance(content, Conversation):
            raise ValueError(
                f'"{column}" has {shorten(row.peek(column))}, and not a list of messages; put text '
                'in "prompt", and ids in "tokens"'
            )
        if all(message.is_blank for message in content.messages):
            raise ValueError(_EMPTY)
        if content.messages[-1].role == "assistant":
            raise ValueError(
                "the last message is the assistant's own; remove it to have it written"
            )
        if (system := self._setup.config.system_prompt) and content.has_system:
            self._notes["rows that keep their own system message, in place of system_prompt"] += 1
        self._conversations += 1
        return self._opened_chat().prompt(content.with_system(system), self._notes)

    def _limit(self, row: layouts.Row) -> int:
        limit = row.peek("max_new_tokens")
        if limit is None:
            return self._setup.config.max_new_tokens
        if type(limit) not in (int, float) or limit < 1 or limit % 1:  # A table may write 8.0.
            raise ValueError(f'"max_new_tokens" must be a count from 1 up, not {shorten(limit)}')
        return int(limit)

    def _note_settings(self, row: layouts.Row) -> None:
        for name, instead in _SETTINGS.items():
            if row.peek(name) is not None:
                self._notes[f'rows whose "{name}" has no effect (use {instead})'] += 1

    def _opened_chat(self) -> Chat:
        if self._chat is None:
            tokenizer = self._setup.tokenizer_for_text()
            if tokenizer is None:
                raise ValueError("text needs a tokenizer: set tokenizer_type and tokenizer_path")
            self._chat = Chat(tokenizer, completion_only=False)
        return self._chat
