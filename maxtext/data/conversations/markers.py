"""Finds the assistant's turns in text that has already been through a chat template.

A template may frame the last turn unlike the earlier ones, and a call unlike an answer. So its
markers are read from renderings of a few trial conversations.
"""

import contextlib
import dataclasses
import functools
import re
from typing import NamedTuple

from maxtext.data.conversations.conversation import END_THINK, THINK, Message, ToolCall
from maxtext.data.conversations.dialects import Dialect
from maxtext.data.conversations.replies import Frame

_TAG = r"(?:<[^<>]+>|\[[^\[\]]+\])\s*"  # Such as <|end|> or [/INST], with the white space after it.


class Turn(NamedTuple):
    """Where a turn of the assistant lies in a text. `end` is after its closing marker."""

    start: int
    end: int
    is_blank: bool
    is_closed: bool


@dataclasses.dataclass(frozen=True)
class Markers:
    """The texts around the assistant's turns. The first of each kind is that of a last answer.

    Attributes:
      openings: come before a turn.
      closings: end a turn, and are trained on with it.
      stops: follow a turn that has no closing.
    """

    openings: list[str]
    closings: list[str]
    stops: list[str] = dataclasses.field(default_factory=list)

    def turns(self, text: str) -> list[Turn]:
        """Returns the assistant's turns. A prompt for one more, at the text's end, is none."""
        found = []
        for match in self._pattern.finditer(text):
            is_blank = not match["said"].replace(THINK, "").replace(END_THINK, "").strip()
            is_closed = bool(match["closing"]) or match.end() < len(text)
            if is_closed or not is_blank:
                found.append(Turn(match.start("said"), match.end(), is_blank, is_closed))
        return found

    def opens_between(self, prompt: str, completion: str) -> bool:
        """Returns whether the completion is part of a turn that these markers open."""
        text = prompt + completion
        # Its opening may lie on either side of the join, or across it.
        return any(
            match.start() <= len(text) - len(completion.lstrip()) and match.end() > len(prompt)
            for match in self._pattern.finditer(text)
        )

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        closings = _any_of([*self.closings, *(closing.rstrip() for closing in self.closings)])
        end = f"(?P<closing>{closings})|(?={_any_of(self.stops)})|\\Z"
        return re.compile(f"(?:{_any_of(self.openings)})(?P<said>.*?)(?:{end})", re.DOTALL)


CHAT_ML = Markers(["<|im_start|>assistant\n"], ["<|im_end|>\n"])


def _any_of(texts: list[str]) -> str:
    """Returns a pattern for the longest of the texts that matches. Blank ones never do."""
    longest_first = sorted((text for text in texts if text.strip()), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def find(dialect: Dialect, frame: Frame) -> Markers:
    """Returns a template's markers, given its frame around one answer."""
    # Some templates end every text with a prompt.
    markers = Markers([frame.opening], [frame.closing.partition(frame.opening)[0]])
    for add in _add_earlier_turns, _add_calls:
        with contextlib.suppress(ValueError):  # The template refuses such conversations.
            add(markers, dialect, frame)
    return markers


def _add_earlier_turns(markers: Markers, dialect: Dialect, frame: Frame) -> None:
    turns = [Message(("user", "assistant")[i % 2], f"TURN{i}") for i in range(4)]
    _, before, after, *_ = re.split(r"TURN\d", dialect.render(turns))
    end_of_question = frame.header.removesuffix(frame.opening)
    # Where only the last turn has a <think> block, an earlier one opens with less.
    shared = before.removeprefix(end_of_question)
    markers.openings.append(
        shared if frame.opening.startswith(shared) else frame.opening.partition(THINK)[0]
    )
    if first_tag := re.match(rf"\s*{_TAG}", after):
        markers.closings.append(first_tag[0])
    markers.stops.append(after)


def _add_calls(markers: Markers, dialect: Dialect, frame: Frame) -> None:
    call = ToolCall("trial_tool", {}, {"id": "123456789"})
    question, calling = Message("user", "Go."), Message("assistant", "", (call,))
    result = Message("tool", "TURN2", fields={"tool_call_id": "123456789", "name": call.name})
    whole = dialect.render([question, calling, result, Message("assistant", "TURN3")])
    _, after_result, _ = re.split(r"TURN\d", whole)
    if not any(opening in after_result for opening in markers.openings):
        markers.openings.append(after_result)  # The turn goes on after the result, as in Gemma 4.
    called = dialect.render([question, calling]).rpartition(call.name)[2]
    if not any(closing.strip() in called for closing in markers.closings):
        markers.closings.extend(re.findall(rf"{_TAG}\Z", called))
