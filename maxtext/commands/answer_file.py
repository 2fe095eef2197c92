"""Writes the output_file of `maxtext generate` in order, and resumes one that is unfinished.

The lines in the file say how far the earlier command got. A hidden record beside the file says
which input, keys and weights made those answers (see docs/formats.md). If there is no record, as
for a copied file, the answers are generated again, and are kept only if they come out the same.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.commands import row_files
from maxtext.commands.answer_rows import AnswerRows, Row, digest, encoded
from maxtext.errors import UserError, shorten
from maxtext.io import sealed, storage
from maxtext.io.growing_file import GrowingFile

FORMAT_VERSION = 1
_LONGEST_LINE = 2**28  # Bytes. A larger file of another kind may have no line end at all.
_ROUNDING = 1e-3  # Of a log-probability that is made again.
_FOREIGN = "exists, and is not an output of `maxtext generate`"
# The facts that are digests, and not keys.
_DIFFERENCES = {
    "input": "another input_file, or one that has changed since",
    "tokenizer": "another tokenizer or chat template",
    "weights": "other weights",
}
log = logging.getLogger(__name__)


def record_path(output: str) -> str:
    """Returns the path of a file's record. It is hidden, so it is not among a folder's data."""
    folder, _, name = output.rpartition("/")
    return f"{folder}/.{name}.generate.json"


class AnswerFile:
    """The output file, as the one process that writes it sees it.

    Call `require` with everything that decides the answers, and then `add` with the answers. A file
    that holds something else is refused with a UserError. If `may_replace` is set, it is replaced
    instead, but only once the first new answer is ready.

    Attributes:
      done: how many answers, from the first on, need not be generated.
    """

    def __init__(self, path: str, rows: AnswerRows, may_replace: bool) -> None:
        self.done, self._path, self._rows, self._may_replace = 0, path, rows, may_replace
        self._file, self._facts = GrowingFile(path), dict[str, Any]()
        self._found = list[tuple[str, Any]]()  # The digest and the logprobs of each line's answer.
        self._recorded: dict[str, Any] = {}
        self._first, self._mismatch = "", ""  # The first line's digest; why a line is not ours.
        try:
            if storage.exists(path):
                self._read()
        except BaseException:
            self.close()
            raise

    def require(self, facts: Mapping[str, Any]) -> None:
        """Records settings that decide the answers, and refuses a file made with other ones."""
        self._facts |= facts
        for name, value in facts.items():
            if (earlier := self._recorded.get(name, value)) != value:
                key = f"{name}={shorten(earlier)}, and not {shorten(value)}"
                self._refuse(f"holds answers that were made with {_DIFFERENCES.get(name, key)}")
        if self._mismatch:  # Checked last, as a differing setting is the clearer message.
            self._refuse(self._mismatch)

    def add(self, lines: Sequence[Row]) -> None:
        """Writes the lines that follow those that are done, or checks them against the file's."""
        unchecked = max(0, len(self._found) - self.done)
        for index, line in enumerate(lines[:unchecked], self.done):
            if not _is_same_answer(self._found[index], _answer(line)):
                self._refuse(f"holds answers that this command does not give (answer {index + 1})")
        self.done += len(lines)
        self._first = self._first or _answer_digest(lines[0])
        new = list(map(encoded, lines[unchecked:]))
        if not self._recorded and self.done >= len(self._found):
            # In this order, no kill leaves a record beside answers that it does not describe.
            if storage.exists(path := record_path(self._path)):
                storage.remove(path)
            if new:
                self._file.append(new.pop(0))
            fields = {"format_version": FORMAT_VERSION, "facts": self._facts, "first": self._first}
            storage.write(path, json.dumps(sealed.seal(fields)).encode())
            self._recorded = self._facts
        if new:
            self._file.append(b"".join(new))

    def log_start(self) -> None:
        """Says what will be done with the answers that are there."""
        if self.done == self._rows.count:
            log.info(
                f"{self._path} is finished: it has all {self.done:,} answers, and is left as it "
                "is. overwrite_output=True makes them again"
            )
        elif self.done:
            log.info(f"Going on after {self.done:,} of {self._rows.count:,} answers")
        elif self._found:
            log.warning(
                f"{self._path} has {len(self._found):,} answers, and no record of what made them "
                f"({record_path(self._path)}). They are made again, and kept if they are the same"
            )

    def close(self) -> None:
        """Writes out any answers that are still buffered, and closes the file."""
        self._file.close()

    def _read(self) -> None:
        with storage.File(self._path, 0, "").open() as file:
            while (text := file.readline(_LONGEST_LINE)).endswith(b"\n"):
                if text.strip() and not self._take(text):
                    break
                self._file.keep += len(text)
            else:  # What is left was torn by a kill or a full disk. A power cut may leave zeros.
                torn = text.rstrip(b"\0").strip()
                has_room = 0 < len(self._found) < self._rows.count
                if torn and not (has_room or (not self._found and self._rows.may_start(torn))):
                    self._mismatch = "has more than these answers" if self._found else _FOREIGN
        self._recorded = self._read_record() if self._first else {}
        self.done = len(self._found) if self._recorded else 0
        if self._may_replace and self.done in (0, self._rows.count):
            self._start_again()

    def _take(self, text: bytes) -> bool:
        """Notes the file's next line, and returns whether it is the answer that belongs there."""
        try:
            line = json.loads(text)
            answer = _answer(line)
        except (ValueError, TypeError, KeyError, RecursionError):
            after = f"is damaged after {len(self._found):,} answers"
            self._mismatch = after if self._found else _FOREIGN
            return False
        self._first = self._first or _answer_digest(line)
        if not self._rows.belongs_at(len(self._found), line):
            self._mismatch = (
                f"does not follow the rows of input_file (answer {len(self._found) + 1})"
            )
            return False
        self._found.append(answer)
        return True

    def _read_record(self) -> dict[str, Any]:
        """Returns the recorded facts; none if the record is absent, damaged or another file's."""
        if not storage.exists(path := record_path(self._path)):
            return {}
        try:
            stored = json.loads(storage.read(path))
            if (version := stored["format_version"]) > FORMAT_VERSION and not self._may_replace:
                raise UserError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}; use the release that wrote it, or set overwrite_output=True"
                )
            fields = sealed.unseal(stored, is_required=True)
            is_its_own = version == FORMAT_VERSION and fields["first"] == self._first
            return dict(fields["facts"]) if is_its_own else {}
        except (ValueError, TypeError, KeyError, RecursionError):
            return {}

    def _refuse(self, cause: str) -> None:
        if not self._may_replace:
            raise row_files.occupied(self._path, cause)
        log.info(f"{self._path} {cause}. It will be replaced")
        self._start_again()

    def _start_again(self) -> None:
        self.done = self._file.keep = 0
        self._found, self._recorded, self._first, self._mismatch = [], {}, "", ""


def _answer(line: Row) -> tuple[str, Any]:
    ending = [line["completion_tokens"], line["finish_reason"]]
    return digest(ending), np.array(line["logprobs"], np.float32)


def _answer_digest(line: Row) -> str:
    return digest([line["completion_tokens"], line["logprobs"]])


def _is_same_answer(found: tuple[str, Any], made: tuple[str, Any]) -> bool:
    is_alike = found[0] == made[0] and found[1].shape == made[1].shape
    return is_alike and np.allclose(found[1], made[1], rtol=0, atol=_ROUNDING)
