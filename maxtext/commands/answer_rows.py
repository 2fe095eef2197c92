"""The lines of `generate`'s output_file: each is a row of the input, and one answer to it."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

from maxtext.inference.requests import Answer

Row = dict[str, Any]
log = logging.getLogger(__name__)


class AnswerRows:
    """Says what belongs on each line. Lines are counted from 0, without blank ones.

    Attributes:
      count: the lines of a finished file.
    """

    def __init__(
        self, rows: Sequence[Row], answers_each: int, has_text: bool, has_threads: bool = False
    ) -> None:
        self.count, self._rows, self._each = len(rows) * answers_each, rows, answers_each
        self._names = ["answer_index"] * (answers_each > 1) + ["completion"] * has_text
        self._names += ["completion_tokens", "logprobs", "finish_reason"]
        self._names += ["total_tokens", "critical_path_tokens"] * has_threads
        self._renamed = set[str]()

    def line(self, answer: Answer, text: str) -> Row:
        """Returns an answer's line."""
        ours = {
            "answer_index": answer.number,
            "completion": text,
            "completion_tokens": answer.tokens,
            "logprobs": answer.logprobs,
            "finish_reason": answer.finish_reason,
            "total_tokens": len(answer.tokens),
            "critical_path_tokens": answer.critical_path,
        }
        return self._columns(answer.request_number) | {name: ours[name] for name in self._names}

    def belongs_at(self, index: int, line: Row) -> bool:
        """Returns whether a line has the columns of its row, and the right answer_index."""
        row, number = divmod(index, self._each)
        theirs = {name: value for name, value in line.items() if name not in self._names}
        return (
            index < self.count
            and line.keys() >= set(self._names)
            and (self._each == 1 or line["answer_index"] == number)
            and digest(theirs) == digest(self._columns(row))  # As NaN does not equal itself.
        )

    def may_start(self, fragment: bytes) -> bool:
        """Returns whether these bytes may be the first line, cut short."""
        start = encoded(self._columns(0)).removesuffix(b"}\n") + f', "{self._names[0]}"'.encode()
        return start.startswith(fragment[: len(start)])

    def _columns(self, number: int) -> Row:
        """Returns a row of the input. A column that has a name of ours is renamed."""
        row = dict(self._rows[number])
        for name in [name for name in row if name in self._names]:
            other = name
            while other in row:
                other = f"input_{other}"
            row[other] = row.pop(name)
            if name not in self._renamed:
                log.info(f'The column "{name}" of input_file is "{other}" in output_file')
                self._renamed.add(name)
        return row


def encoded(line: Row) -> bytes:
    """Returns a line as it is in the file."""
    return json.dumps(line, ensure_ascii=False).encode() + b"\n"


def digest(value: Any) -> str:
    """Returns a hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
