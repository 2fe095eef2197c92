"""Wraps our tokenizer in transformers' interface, for a user's function that expects that."""

from collections.abc import Sequence
from typing import Any

from maxtext.data.text.tokenizers import Tokenizer


class AsTransformers:
    """The few methods with which MaxText's data processors make a prompt."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        self.bos_token_id, self.eos_token_id = vocabulary.bos, vocabulary.eos
        self.bos_token, self.eos_token = map(tokenizer.name, (vocabulary.bos, vocabulary.eos))

    def apply_chat_template(
        self,
        conversation: list[dict[str, Any]],
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        """Returns the conversation's ids, or its text."""
        if not self._tokenizer.template:
            raise ValueError("the tokenizer has no chat template; set chat_template_path")
        text = self._tokenizer.template.render(conversation, add_generation_prompt, variables)
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of a text."""
        tokenizer = self._tokenizer
        return (
            tokenizer.encode_start(text)
            if add_special_tokens
            else tokenizer.encode_marked([text])[0]
        )

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids."""
        return self._tokenizer.show(list(ids))

    def tokenize(self, text: str) -> list[str]:
        """Returns the text of each token of a text."""
        return list(map(self._tokenizer.piece, self.encode(text, add_special_tokens=False)))
