"""Reads a question and its answer as MaxText's RL does, and puts the question in a template."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from maxtext.data.conversations import cells
from maxtext.data.conversations.conversation import Message
from maxtext.data.conversations.layouts import Row
from maxtext.errors import shorten

QUESTION_COLUMNS = "problem", "prompt", "question"
ANSWER_COLUMNS = "answer", "solution", "expected_answer"
# verl's data sets keep the two inside other columns.
_NESTED = ("extra_info", "raw_problem"), ("reward_model", "ground_truth")
DEFAULT_FIELDS = {
    "SYSTEM_PROMPT": (
        "Solve the problem below. Write your reasoning between {reasoning_start_token} and "
        "{reasoning_end_token}. Then write only the final answer between {solution_start_token} "
        "and {solution_end_token}."
    ),
    "TEMPLATE": "{system_prompt}\n\n{question}",
}


class Template(NamedTuple):
    """A template for the user's turn. `pieces` is its text, split at each {question}."""

    pieces: tuple[str, ...]

    @classmethod
    def of_fields(cls, fields: Any, tags: Mapping[str, str]) -> "Template":
        """Returns the template of MaxText's two fields. Raises ValueError if they are wrong.

        Placeholders are only replaced, as `str.format` would let a file read attributes.
        """
        if not (
            isinstance(fields, dict) and all(isinstance(fields.get(x), str) for x in DEFAULT_FIELDS)
        ):
            raise ValueError(f"it must be an object with the texts {' and '.join(DEFAULT_FIELDS)}")
        system = _unescaped(fields["SYSTEM_PROMPT"])
        for name, tag in tags.items():
            system = system.replace(f"{{{name}}}", tag)
        if len(pieces := fields["TEMPLATE"].split("{question}")) == 1:
            raise ValueError("its TEMPLATE has no place for the {question}")
        return cls(tuple(_unescaped(own).replace("{system_prompt}", system) for own in pieces))

    def turn(self, question: str) -> Message:
        """Returns the turn that asks a question."""
        return Message("user", question.join(self.pieces))


def _unescaped(text: str) -> str:
    return text.replace("{{", "{").replace("}}", "}")


def read(row: Row, column: str) -> tuple[str, list[str]]:
    """Returns a row's question, and the answers that count as right. Raises ValueError.

    `column` is the one that the keys name, which is tried last if it is only the default.
    """
    own = [column] * (column not in QUESTION_COLUMNS)
    question = _first(row, _NESTED[0], [*own, *QUESTION_COLUMNS])
    answer = _first(row, _NESTED[1], list(ANSWER_COLUMNS))
    if question is None or answer is None:
        raise ValueError(
            f'a row needs a "{column}"; or a question ({", ".join(QUESTION_COLUMNS)}) and its '
            f"answer ({', '.join(ANSWER_COLUMNS)}). This has {shorten(row.names, 300)}; name the "
            "prompt's column in train_data_columns and eval_data_columns"
        )
    if isinstance(question, bytes):
        question = question.decode()
    if not isinstance(question, str):
        raise ValueError(
            f"a question must be text, not {shorten(question)}; to take a prompt as it is, name "
            "the data with train_files or hf_path"
        )
    return question, right_answers(answer)


def _first(row: Row, nested: tuple[str, str], columns: list[str]) -> Any:
    outer = cells.decoded(row.peek(nested[0]))
    values = [outer.get(nested[1]) if isinstance(outer, dict) else None, *map(row.peek, columns)]
    return next((value for value in values if value is not None), None)


def right_answers(answer: Any) -> list[str]:
    """Returns the texts that an answer column accepts. GSM8K's is what follows "####"."""
    if isinstance(answer, str) and answer.startswith('["'):
        try:
            answer = json.loads(answer)
        except ValueError:
            answer = [answer]
    texts = answer if isinstance(answer, list) else [answer]
    texts = [text.decode() if isinstance(text, bytes) else str(text) for text in texts]
    return [text.rpartition("####")[2].strip() if "####" in text else text for text in texts]
