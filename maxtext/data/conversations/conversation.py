"""The types for a conversation, to which every layout in a data file is converted."""

import dataclasses
import re
from typing import Any

THINK, END_THINK = "<think>", "</think>"
_INLINE_REASONING = re.compile(rf"\s*(?:{THINK})?(.*?){END_THINK}\s*", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call of a tool. `arguments` is text only where that text is not a JSON object."""

    name: str
    arguments: Any
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # Any others, such as "id".


@dataclasses.dataclass(frozen=True)
class Message:
    """One message.

    Attributes:
      role: "system", "developer", "user", "assistant", "tool", or one that a template may know.
      reasoning: what the row gave in a field of its own, and not inside `content`.
      weight: the loss weight of an assistant's turn. With 0 it is only context.
      fields: any others, such as "name" and "tool_call_id". They go to the template.
    """

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    weight: float = 1.0
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_trained(self) -> bool:
        """Whether this is an assistant's turn with weight."""
        return self.role == "assistant" and self.weight > 0

    @property
    def is_blank(self) -> bool:
        """Whether it says nothing and calls nothing."""
        return not (self.answer or self.any_reasoning or self.tool_calls)

    @property
    def inline_reasoning(self) -> re.Match[str] | None:
        """The <think> block that opens an assistant's `content`. Group 1 is its text."""
        has_block = self.role == "assistant" and END_THINK in self.content
        return _INLINE_REASONING.match(self.content) if has_block else None

    @property
    def any_reasoning(self) -> str:
        """The reasoning, wherever the row has it, without white space around it."""
        inline = self.inline_reasoning
        return self.reasoning.strip() or (inline[1].strip() if inline else "")

    @property
    def answer(self) -> str:
        """The content after any reasoning, without white space around it."""
        inline = self.inline_reasoning
        return self.content[inline.end() if inline else 0 :].strip()


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Messages, with the tools on offer and any other variables for the chat template.

    `prompt` is the indices of the messages that the row gave as its prompt. They are only context.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    prompt: range = range(0)

    @property
    def has_system(self) -> bool:
        """Whether a system message opens it."""
        return any(first.role in ("system", "developer") for first in self.messages[:1])

    def with_system(self, system_prompt: str) -> "Conversation":
        """Returns it opened by this system message, unless it has one of its own."""
        if not system_prompt or self.has_system:
            return self
        messages = [Message("system", system_prompt), *self.messages]
        return dataclasses.replace(self, messages=messages)
