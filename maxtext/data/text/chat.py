"""Turns a conversation into paths of tokens, with loss weight on what the assistant says.

Each assistant turn gets a path of its own, with just the tokens that it would have at inference.
Where a template rewrites earlier turns, those paths fork; otherwise they merge into one chain.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxtext.data.text.tokenizers import Tokenizer
from maxtext.data.trees import TokenPath
from maxtext.errors import shorten

MAX_MESSAGES = 2000
Message = dict[str, Any]
_CHAT_ML = "<|im_start|>assistant\n", "<|im_end|>\n"
# How ShareGPT's data sets spell the roles.
_ROLES = {"human": "user", "gpt": "assistant"}


def as_messages(value: Any, role: str = "") -> list[Message]:
    """Returns a column's value as messages with a "role" and a "content", or raises ValueError.

    If a `role` is given, text stands for one message of that role.
    """
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or len(value) > MAX_MESSAGES:
        raise ValueError(
            f"expected a list of up to {MAX_MESSAGES:,} messages, not {shorten(value)}"
        )
    return list(map(_message, value))


def _message(value: Any) -> Message:
    # Parquet gives every message every field that any has, with null for the missing ones.
    fields = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if isinstance(fields.get("from"), str) and "value" in fields:
        fields = {"role": _ROLES.get(fields["from"], fields["from"]), "content": fields["value"]}
    content = fields.setdefault("content", "") if "tool_calls" in fields else fields.get("content")
    if not (isinstance(fields.get("role"), str) and isinstance(content, str)):
        raise ValueError(f'a message needs a "role" and a "content", both text: {shorten(value)}')
    return fields


def _common_prefix_length(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


@dataclasses.dataclass(frozen=True)
class Chat:
    """Tokenises conversations. Its methods raise ValueError for a row that cannot be used.

    With `completion_only`, only the assistant's tokens have weight.
    """

    tokenizer: Tokenizer
    completion_only: bool

    def from_messages(self, messages: list[Message], tools: Any, first: int = 0) -> list[TokenPath]:
        """Returns a path for each assistant turn from message `first` on.

        Without `completion_only`, it returns one path of the whole conversation.
        """
        if not (template := self.tokenizer.template):
            raise ValueError("the tokenizer has no chat template; set chat_template_path")
        if not self.completion_only and messages:
            return [self._path(template.render(messages, False, tools), [0])]
        paths = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index < max(1, first):
                continue
            prompt = template.render(messages[:index], True, tools)
            whole = template.render(messages[: index + 1], False, tools)
            if not whole.startswith(prompt):
                same = _common_prefix_length(prompt, whole)
                raise ValueError(
                    f"the chat template writes {shorten(prompt[same:])} to prompt message "
                    f"{index + 1}, but {shorten(whole[same:])} once it is there, so the "
                    "assistant's tokens cannot be told; give another in chat_template_path"
                )
            paths.append(self._path(whole, [len(prompt)]))
        return paths

    def from_pair(self, prompt: Any, completion: Any, tools: Any) -> list[TokenPath]:
        """Returns the paths of a prompt and its completion, each either text or messages.

        With a chat template, text becomes one turn. Without one, the two texts are joined as they
        are.
        """
        if self.tokenizer.template or not (isinstance(prompt, str) and isinstance(completion, str)):
            before, after = as_messages(prompt, "user"), as_messages(completion, "assistant")
            return self.from_messages(before + after, tools, len(before))
        return [self._plain(prompt + completion, len(prompt) if self.completion_only else 0)]

    def from_text(self, text: str) -> list[TokenPath]:
        """Returns the one path of a conversation that is already rendered as text."""
        for opening, closing in self._markers:
            end = f"{re.escape(closing)}|{re.escape(closing.rstrip())}|\\Z"
            turns = list(re.finditer(f"{re.escape(opening)}(.*?(?:{end}))", text, re.DOTALL))
            if turns:
                cuts = [at for turn in turns for at in turn.span(1)]
                return [self._path(text, cuts if self.completion_only else [0])]
        if not self.completion_only:
            return [self._plain(text, 0)]
        raise ValueError(
            f"no assistant's turn opens with {self._markers[0][0]!r}; mend the row, or set "
            "sft_train_on_completion_only=False to train on all of the text"
        )

    @property
    def end_of_turn(self) -> int | None:
        """The id of the special token that closes an assistant turn, or None."""
        with contextlib.suppress(ValueError):
            return self.tokenizer.special.get(self._markers[0][1].strip())
        return None

    @functools.cached_property
    def _markers(self) -> list[tuple[str, str]]:
        """The texts that open and close an assistant turn: the template's, then ChatML's."""
        if not (template := self.tokenizer.template):
            return [_CHAT_ML]
        question, answer = as_messages("QUESTION", "user"), as_messages("ANSWER", "assistant")
        asked, prompt = (template.render(question, then) for then in (False, True))
        opening = prompt[_common_prefix_length(asked, prompt) :]
        opening = opening or prompt.rpartition("QUESTION")[2]
        closing = template.render(question + answer, False).rpartition("ANSWER")[2]
        return [(opening, closing), _CHAT_ML] if opening and closing.strip() else [_CHAT_ML]

    def _plain(self, text: str, start: int) -> TokenPath:
        """Returns text as a path between BOS and EOS, with weight from character `start` on."""
        tokens, weights = self._path(text, [start])
        first, last = self.tokenizer.prefix, self.tokenizer.suffix
        weights = np.concatenate([np.zeros_like(first), weights, np.ones_like(last)])
        return TokenPath(np.concatenate([first, tokens, last]), weights.astype(np.float32))

    def _path(self, text: str, cuts: Sequence[int]) -> TokenPath:
        """Returns text as a path whose weight starts at 0, and flips at each character in `cuts`.

        No token lies across a cut.
        """
        ends = [*cuts, len(text)]
        prefixes = self.tokenizer.encode_marked([text[:end] for end in ends])
        tokens: list[int] = []
        weights: list[int] = []
        for index, prefix in enumerate(prefixes):
            # A token spans the cut, so the piece is encoded alone. That is only the fallback, as
            # a tokenizer may treat the start of a text differently.
            if prefix[: len(tokens)] != tokens:
                piece = text[ends[index - 1] : ends[index]]
                prefix = tokens + self.tokenizer.encode_marked([piece])[0]
            weights += [index % 2] * (len(prefix) - len(tokens))
            tokens = prefix
        return TokenPath(np.array(tokens, np.int32), np.array(weights, np.float32))
