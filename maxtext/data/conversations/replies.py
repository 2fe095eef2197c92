"""Finds what the assistant must write after a prompt: its reply.

Usually the text with the turn starts with the prompt, and the reply is the rest. Three kinds of
template need more:

- Mistral's moves the system text to the last question, so the two texts differ before the turn.
- DeepSeek-R1's ends the prompt with text that it does not write once the turn is there: <think>.
- Several remove the reasoning from every turn, as they are meant for a chat's history.
"""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from maxtext.data.conversations.conversation import END_THINK, THINK, Message
from maxtext.data.conversations.prefixes import Render
from maxtext.data.text.splicing import common_prefix_length
from maxtext.errors import shorten

_QUESTION, _ANSWER = "QUESTION", "ANSWER"
_EMPTY_REASONING = f"{THINK}\n\n{END_THINK}\n\n"


class Frame(NamedTuple):
    """The texts that a chat template writes around an answer, found by rendering one turn."""

    start: str  # Before the question.
    opening: str  # What asks for an answer, as far as it stays once the answer is there.
    header: str  # From the question to the end of `opening`.
    forced: str  # After the header, only in a prompt.
    written: str  # After the header, only before an answer.
    closing: str  # After the answer.


def find_frame(render: Render, system: Sequence[dict[str, Any]] = ()) -> Frame:
    """Returns a template's frame, after any system messages. Raises ValueError if it refuses."""
    question = [*system, {"role": "user", "content": _QUESTION}]
    start, _, prompted = render(question, True).rpartition(_QUESTION)
    asked = render(question, False).rpartition(_QUESTION)[2]
    whole = render([*question, {"role": "assistant", "content": _ANSWER}], False)
    answered, _, closing = whole.rpartition(_QUESTION)[2].rpartition(_ANSWER)
    header = prompted[: common_prefix_length(prompted, answered)]
    if header != prompted and header.rfind("<") > header.rfind(">"):
        header = header.rpartition("<")[0]  # <think> and </think> share no token.
    opening = header[common_prefix_length(asked, header) :] or header
    return Frame(start, opening, header, prompted[len(header) :], answered[len(header) :], closing)


@dataclasses.dataclass(frozen=True)
class Replies:
    """Finds the replies of one conversation.

    Attributes:
      system: the messages before its first question, as the template takes them.
      knows_reasoning: whether the template's source has </think>.
    """

    render: Render
    system: Sequence[dict[str, Any]]
    knows_reasoning: bool
    notes: collections.Counter

    def find(self, message: Message, number: int, prompt: str, whole: str) -> str:
        """Returns the reply of message `number`, given the texts before it and with it.

        Raises ValueError if the two texts cannot be matched.
        """
        thinks = prompt[-80:].rstrip().endswith(THINK)
        if whole.startswith(prompt):
            turn, lacks_start = whole[len(prompt) :], False
        else:
            turn, lacks_start = self._turn(number, prompt, whole), thinks
        may_think = self.knows_reasoning and not prompt[-80:].rstrip().endswith(END_THINK)
        if (may_think or thinks) and _words(message.any_reasoning) not in _words(turn):
            turn, lacks_start = _reasoning_block(message) + _after_reasoning(turn), thinks
            if not thinks:
                self.notes["turns whose reasoning the chat template removed; it is put back"] += 1
        elif thinks and END_THINK not in turn and lacks_start:
            turn = _EMPTY_REASONING + turn.lstrip()
            label = f"turns without reasoning, where the chat template opens {THINK}; it is closed"
            self.notes[label] += 1
        if lacks_start:  # The prompt has written it.
            turn = turn.lstrip().removeprefix(THINK)
            return turn.removeprefix("\n") if prompt.endswith("\n") else turn
        return turn

    @functools.cached_property
    def _frame(self) -> Frame:
        return find_frame(self.render, self.system)

    def _turn(self, number: int, prompt: str, whole: str) -> str:
        """Returns the last turn of `whole`, which does not start with `prompt`."""
        frame = self._frame
        asked = prompt.removesuffix(frame.forced)
        same = common_prefix_length(asked, whole)
        if same < len(asked):
            # What comes before differs, so the turn follows the longest end of the prompt that is
            # there. That must reach back over the header, or it is there by chance.
            rest, tail = whole[same:], asked[same:]
            at = bisect.bisect_left(range(len(tail)), True, key=lambda at: tail[at:] in rest)
            if len(tail) - at < max(1, len(frame.header)):
                raise ValueError(
                    f"the chat template writes {shorten(prompt[same:])} to prompt message "
                    f"{number}, but {shorten(rest)} once it is there, so the assistant's tokens "
                    "cannot be told; give another in chat_template_path"
                )
            same += rest.index(tail[at:]) + len(tail) - at
        turn = whole[same:]
        if frame.forced and asked != prompt:
            is_repeated = turn.startswith(frame.forced) and THINK not in frame.forced
            return turn.removeprefix(frame.forced if is_repeated else frame.written)
        return turn


def _words(text: str) -> str:
    return "".join(text.split())


def _reasoning_block(message: Message) -> str:
    """Returns a message's reasoning between its tags: as the row has it, else as R1 writes it."""
    if not message.reasoning.strip() and (inline := message.inline_reasoning):
        block = inline[0].lstrip()
        return block if block.startswith(THINK) else THINK + inline[0]
    return f"{THINK}\n{message.reasoning.strip()}\n{END_THINK}\n\n"


def _after_reasoning(turn: str) -> str:
    """Returns a turn without the empty block that a template may leave where the reasoning was."""
    return turn.lstrip().removeprefix(THINK).lstrip().removeprefix(END_THINK).lstrip()
