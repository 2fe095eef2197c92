"""Turns the keys `prompt` and system_prompt, and other text to continue, into tokens."""

import collections
import logging
from typing import NamedTuple

from maxtext.configs.rules import sampling
from maxtext.configs.schema import Config
from maxtext.data.conversations.chat import Chat
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError, refuse

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    """A prompt's tokens, with its place for a message: a key, or a file and a row."""

    place: str
    tokens: list[int]
    max_new_tokens: int


def prompt_of_the_key(c: Config, tokenizer: Tokenizer | None) -> Prompt:
    """Returns the key `prompt` as tokens. If it is empty, they start a document."""
    if tokenizer is None:
        raise UserError("generating needs a tokenizer: set tokenizer_type and tokenizer_path")
    refuse(sampling.conflicts_of_one_prompt(c))
    notes = collections.Counter[str]()
    try:
        c.prompt.encode()
        if not c.use_chat_template:
            tokens = tokenizer.encode_start(c.prompt)
        elif tokenizer.template:
            turn = Conversation([Message("user", c.prompt)]).with_system(c.system_prompt)
            tokens = Chat(tokenizer, completion_only=False).prompt(turn, notes)
        else:
            raise ValueError("use_chat_template needs a template; set chat_template_path")
    except ValueError as error:
        raise UserError(f"prompt: {error}") from None
    for note in +notes:
        log.warning(f"The prompt has {note}")
    vocabulary = tokenizer.vocabulary
    start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
    if tokens:
        return Prompt("prompt", tokens, c.max_new_tokens)
    if start is None:
        raise UserError("prompt is empty, and the tokenizer has no beginning token; give some text")
    return Prompt("prompt", [start], c.max_new_tokens)
