"""RL's prompts: from a file's records to tokens, beside the columns that rewards are given."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.data import trees
from maxtext.data.cache import index
from maxtext.data.conversations import cells, layouts, questions
from maxtext.data.conversations.conversation import Conversation
from maxtext.data.datasets.items import ItemRecipe, Stored
from maxtext.data.datasets.record import Record
from maxtext.errors import shorten
from maxtext.io.storage import File

FORMAT_VERSION = 1
MAX_COLUMN_BYTES = 2**24  # Of one row's columns together, as JSON.
# Reward functions are given these, in place of any such columns.
ARGUMENTS = frozenset(
    {
        *("prompts", "completions", "completion_ids", "critical_path_tokens"),
        *("tmvp_config", "trainer_state", "log_metric", "log_extra"),
    }
)
# Makes a row's "prompts", as text that has been through the chat template, and its other columns.
Processor = Callable[[dict[str, Any]], Mapping[str, Any]]


class Prompt(NamedTuple):
    """A prompt.

    Attributes:
      tokens: its ids.
      given: as the row has it: text, messages or ids.
      columns: the row's others.
      place: its file and line, for messages.
    """

    tokens: np.ndarray
    given: Any
    columns: dict[str, Any]
    place: str

    @property
    def is_chat(self) -> bool:
        """Whether the row gave it as messages."""
        return isinstance(self.given, list) and isinstance(self.given[0], dict)

    @property
    def tree(self) -> trees.Forest:
        """Its tokens as a chain, of which none is trained on."""
        return trees.forest(self.tokens, weights=np.zeros(len(self.tokens)))


def from_document(files: Sequence[File], document: np.ndarray) -> Prompt:
    """Returns a stored prompt: its length, its ids, and the bytes of a JSON list.

    That has the number of its file among `files`, and not the path, so that the files may move.
    """
    tokens, text = np.split(document[1:], document[:1])
    given, columns, file, place = json.loads(text.astype(np.uint8).tobytes())
    return Prompt(tokens, given, columns, f"{files[file].path}, {place}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptRecipe(ItemRecipe):
    """A recipe for a token cache of prompts.

    Attributes:
      length: longer prompts are skipped.
      template: makes a prompt of a row's question.
      asks_always: a row's "prompt" is a question too, as in MaxText.
      use_chat_template: text is given as a user's turn.
      system_prompt: opens each conversation that has no system message.
      processor: the user's own reader of a row, in place of all that.
      processor_digest: a hash of all that the processor depends on.
    """

    length: int
    template: questions.Template
    asks_always: bool = False
    use_chat_template: bool = False
    system_prompt: str = ""
    processor: Processor | None = None
    processor_digest: str = ""

    @property
    def content(self) -> str:
        return f"{super().content.replace('documents', 'prompts')} up to {self.length}"

    @property
    def threads(self) -> int:
        return 1 if self.processor else super().threads  # A user's code may not expect more.

    def header_names(self) -> Sequence[str]:
        return [*self.columns, *questions.QUESTION_COLUMNS]

    def inputs(self) -> list[Any]:
        reading = self.asks_always, self.use_chat_template, self.system_prompt
        own = self.length, self.template, reading, self.processor_digest
        return [*super().inputs(), "prompts", FORMAT_VERSION, own]

    def is_text(self, item: Record) -> bool:
        if not isinstance(item.fields, Mapping):
            return False
        row = item.row(self.columns, collections.Counter())
        return not layouts.is_ids(row.peek(self.columns[0]))

    def store(self, record: Record, noted: collections.Counter) -> Stored | None:
        row = record.row(self.columns, noted)
        layouts.require_unicode(record.fields)
        given, tokens, columns = self._read(row, dict(record.fields), noted)
        if not tokens:
            noted["empty prompts, which are skipped"] += 1
            return None
        if len(tokens) > self.length:
            noted[f"prompts over max_prefill_predict_length={self.length}, which are skipped"] += 1
            return None
        ids = self.checked_ids(self.columns[0], tokens)
        for name in sorted(ARGUMENTS & columns.keys()):
            noted[f'rows whose "{name}" no reward function gets, as that argument is taken'] += 1
        as_text = functools.partial(_as_text, noted)
        content = json.dumps([given, columns], default=as_text, sort_keys=True)
        if len(content) > MAX_COLUMN_BYTES:
            raise ValueError(f"its columns may take up to {MAX_COLUMN_BYTES:,} bytes; drop some")
        place = self._file_numbers[record.path], f"{record.unit} {record.number}"
        text = json.dumps([given, columns, *place], default=str).encode()
        document = np.concatenate([[len(ids)], ids, np.frombuffer(text, np.uint8)], dtype=np.int32)
        return Stored(document, index.content_hash(content))

    @functools.cached_property
    def _file_numbers(self) -> dict[str, int]:
        return {file.path: number for number, file in enumerate(self.files)}

    def _read(
        self, row: layouts.Row, fields: dict[str, Any], noted: collections.Counter
    ) -> tuple[Any, list[int], dict[str, Any]]:
        """Returns the prompt as reward functions get it, its ids, and the other columns."""
        column = self.columns[0]
        if self.processor:
            made = dict(self.processor(fields))
            text = made.pop("prompts")
            return text, self.chat.tokenizer.encode_marked([text])[0], made
        if self.asks_always or not row.has(column):
            question, answers = questions.read(row, column)
            text, tokens = self._asked(question, noted)
            return text, tokens, fields | {"question": question, "answer": json.dumps(answers)}
        others = {name: x for name, x in fields.items() if name.casefold() != column.casefold()}
        value = row.peek(column)
        if cells.is_missing(value):
            return value, [], others
        if layouts.is_ids(value):
            return value, value, others
        if layouts.holds_messages(value):
            given = cells.without_nulls(cells.as_list(column, value))
            return given, self._of_chat(row, column, noted), others
        if not isinstance(value, str):
            raise ValueError(f'"{column}" must hold text, messages or ids, not {shorten(value)}')
        if self.use_chat_template:
            turn = layouts.Row(others | {column: [{"role": "user", "content": value}]})
            return value, self._of_chat(turn, column, noted), others
        noted["prompts of plain text, which get no system_prompt"] += bool(self.system_prompt)
        return value, self.chat.tokenizer.encode_start(value), others

    def _of_chat(self, row: layouts.Row, column: str, noted: collections.Counter) -> list[int]:
        conversation = layouts.read(row, [column], True, noted)
        if not (isinstance(conversation, Conversation) and conversation.messages):
            raise ValueError(f'"{column}" must hold messages, not {shorten(row.peek(column))}')
        if conversation.messages[-1].role == "assistant":
            raise ValueError("the last message is the assistant's own; remove it, to have it drawn")
        return self.chat.prompt(conversation.with_system(self.system_prompt), noted)

    def _asked(self, question: str, noted: collections.Counter) -> tuple[str, list[int]]:
        """Returns the text and the ids of a question in the template."""
        chat, turn = self.chat, self.template.turn(question)
        if not question.strip():
            return question, []
        if not chat.tokenizer.template_sources:
            noted["questions that are asked as plain text, as there is no chat template"] += 1
            return turn.content, chat.tokenizer.encode_start(turn.content)
        tokens = chat.prompt(Conversation([turn]).with_system(self.system_prompt), noted)
        return chat.tokenizer.show(tokens), tokens


def _as_text(noted: collections.Counter, value: Any) -> str:
    noted[f"values of type {type(value).__name__}, which reward functions get as text"] += 1
    return str(value)
