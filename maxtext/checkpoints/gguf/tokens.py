"""The types that the converters of tokenizers share, and the texts that test a conversion."""

import dataclasses
from typing import Any

from gguf import TokenType

from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError

# They tell apart the ways in which tokenizers split digits, letters, marks and white space.
PROBES = (
    "The cat's 1234567 naïve ﬁsh sat on a mat, and then ran home.",
    "WE'LL see: camelCase HTMLParser don't x²=3.14 $5 (a+b)/c ...!? a/b;/\nc",
    "if x:\n        y()  \t\r\n\n\nz   12 \n  end.\n\n",
    "猫が好き 中文123 Привет мир नमस्ते \uff21 😀😀",
)


@dataclasses.dataclass(frozen=True)
class Token:
    """One entry of the vocabulary. Of two merges, SentencePiece takes that of the higher score."""

    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


@dataclasses.dataclass(frozen=True)
class Converted:
    """A tokenizer as one of llama.cpp's.

    Attributes:
      tokens: by id. The added tokens may be missing.
      metadata: its settings, without "tokenizer.ggml." before each.
    """

    tokens: dict[int, Token]
    metadata: dict[str, Any]


def refusal(tokenizer: Tokenizer, cause: str) -> UserError:
    """Returns the error for a tokenizer that llama.cpp would not reproduce."""
    return UserError(
        f"tokenizer_path={tokenizer.config.path} cannot be exported as GGUF: {cause}. llama.cpp "
        "would give the model other tokens. export_format=huggingface keeps this tokenizer"
    )


def chat_probe(tokenizer: Tokenizer) -> str:
    """Returns a short conversation as the chat template writes it; "" if there is none."""
    turns = ("user", "The cat?"), ("assistant", "It sat."), ("user", "And then?")
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        return tokenizer.template.render(messages, True) if tokenizer.template else ""
    except ValueError:  # It wants other messages.
        return ""
