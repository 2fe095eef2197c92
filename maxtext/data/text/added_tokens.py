"""Added tokens: those that are found whole in a text, before the rest is split into pieces."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """An added token, with the settings that Hugging Face's files give one."""

    content: str
    id: int | None = None  # None if its file gives it no id.
    special: bool = True
    lstrip: bool = False  # It swallows the white space on its left.
    rstrip: bool = False
    single_word: bool = False  # It is not found inside a word.
    normalized: bool = False

    def settings(self) -> dict[str, Any]:
        """Returns the fields as `tokenizers.AddedToken` and tokenizer_config.json take them."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "id"}


class Splitter:
    """Cuts texts at added tokens, for the libraries that cannot."""

    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._tokens = {token.content: token for token in tokens}
        longest_first = sorted(self._tokens.values(), key=lambda token: -len(token.content))
        choices = [
            rf"(?<!\w){re.escape(token.content)}(?!\w)"
            if token.single_word
            else re.escape(token.content)
            for token in longest_first
        ]
        self._pattern = re.compile(f"({'|'.join(choices) or '(?!)'})")

    def first(self, text: str) -> int:
        """Returns where the first added token starts, or the text's length if it has none."""
        match = self._pattern.search(text)
        return match.start() if match else len(text)

    def split(self, text: str) -> tuple[list[str], list[AddedToken]]:
        """Returns the n + 1 stretches of ordinary text, and the n added tokens between them."""
        parts = self._pattern.split(text)
        stretches, tokens = parts[::2], [self._tokens[content] for content in parts[1::2]]
        for index, token in enumerate(tokens):
            if token.lstrip:
                stretches[index] = stretches[index].rstrip()
            if token.rstrip:
                stretches[index + 1] = stretches[index + 1].lstrip()
        return stretches, tokens
