"""Renders a conversation up to each of its turns, in linear time where the template allows.

Rendering all messages before each turn is quadratic. But most templates write a message from little
more than itself, so what a turn changes can be seen in a window: the opening messages and the last
few. The changes are then checked against whole renderings, at the last turn and at turns 1, 2, 4, 8
and so on before it. A template that fails the check is rendered whole for every turn.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from maxtext.data.text.splicing import common_prefix_length

Render = Callable[[Sequence[dict[str, Any]], bool], str]

_SHORT = 24  # A conversation of up to so many messages needs no window.
_KEPT, _WINDOW = 4, 12  # A window has at least, and is moved when it has over, so many messages.


class Prefix(NamedTuple):
    """The first `messages` of a conversation; with `then_assistant`, as a prompt."""

    messages: int
    then_assistant: bool


class _Change(NamedTuple):
    removed: int  # Characters, from the end of the text before.
    added: str

    def applied_to(self, text: str) -> str:
        return text[: len(text) - self.removed] + self.added


def render_all(
    render: Render, messages: Sequence[dict[str, Any]], prefixes: Sequence[Prefix]
) -> Iterator[str]:
    """Yields the text of each prefix. They must be in order of length."""
    changes = _checked_changes(render, messages, prefixes) if len(messages) > _SHORT else None
    if changes is None:
        yield from (render(messages[:count], then) for count, then in prefixes)
        return
    text = ""
    for change in changes:
        yield (text := change.applied_to(text))


def _checked_changes(
    render: Render, messages: Sequence[dict[str, Any]], prefixes: Sequence[Prefix]
) -> list[_Change] | None:
    """Returns how each prefix's text differs from the one before, or None if windows mislead."""
    checked = {2**power + i for power in range(len(prefixes).bit_length()) for i in (0, 1)}
    checked |= {len(prefixes) - 2, len(prefixes) - 1}
    changes, text = [], ""
    try:
        for index, change in enumerate(_changes(render, messages, prefixes)):
            text, (count, then) = change.applied_to(text), prefixes[index]
            if index in checked and text != render(messages[:count], then):
                return None
            changes.append(change)
    except ValueError:  # The template may refuse a window. If it refuses the whole, that is raised.
        return None
    return changes


def _changes(
    render: Render, messages: Sequence[dict[str, Any]], prefixes: Sequence[Prefix]
) -> Iterator[_Change]:
    roles = [message["role"] for message in messages]
    # The opening ends with the first question. A window goes on from a later turn of the assistant.
    opening = start = roles.index("assistant")

    def in_window(prefix: Prefix) -> str:
        kept = [*messages[: min(opening, prefix.messages)], *messages[start : prefix.messages]]
        return render(kept, prefix.then_assistant)

    before, previous = "", Prefix(0, False)
    for prefix in prefixes:
        if previous.messages - start > _WINDOW:
            earlier = range(previous.messages - _KEPT, start, -1)
            start = next((index for index in earlier if roles[index] == "assistant"), start)
            before = in_window(previous)
        text = in_window(prefix)
        same = common_prefix_length(before, text)
        yield _Change(len(before) - same, text[same:])
        before, previous = text, prefix
