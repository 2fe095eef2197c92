"""The tokenizer, its special tokens and its chat templates, as the metadata of a GGUF file."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

import tokenizers
from gguf import TokenType

from maxtext.checkpoints.gguf import byte_level, pieces
from maxtext.checkpoints.gguf.tokens import Converted, Token, chat_probe, refusal
from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import shorten

_ENDS = "eos_token_id", "eot_token_id", "eom_token_id"  # Each of them ends an answer.
log = logging.getLogger(__name__)


def metadata(tokenizer: Tokenizer | None, size: int, stops: Sequence[int]) -> dict[str, Any]:
    """Returns the metadata for an embedding of `size` rows. The tokens `stops` end an answer.

    Raises:
      UserError: if llama.cpp has no tokenizer that gives the same ids.
    """
    if not tokenizer:
        log.warning(
            "No tokenizer is exported, as none is named, so llama.cpp's programs cannot give this "
            "model text: see tokenizer_path"
        )
        return {"tokenizer.ggml.model": "none"}
    converted = _convert(tokenizer)
    tokens = _listed(converted.tokens | _added_tokens(tokenizer, converted), size)
    own = converted.metadata | _special_ids(tokenizer, stops)
    own |= {"tokens": [x.text for x in tokens], "token_type": [int(x.kind) for x in tokens]}
    if "merges" not in own:
        own["scores"] = [x.score for x in tokens]
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | _templates(tokenizer)


def _convert(tokenizer: Tokenizer) -> Converted:
    if tokenizer.config.kind == "sentencepiece":
        return pieces.from_model(tokenizer)
    description = tokenizer_files(tokenizer)["tokenizer.json"].decode()
    written = json.loads(description)
    model = written["model"]
    if model["type"] != "BPE":
        raise refusal(tokenizer, f"its model is {model['type']}, and not BPE")
    for setting in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model[setting]:
            raise refusal(tokenizer, f"it has {setting}={shorten(model[setting])}")
    if '"ByteLevel"' in json.dumps(written["pre_tokenizer"]):
        return byte_level.convert(tokenizer, tokenizers.Tokenizer.from_str(description), written)
    if not model["byte_fallback"]:
        raise refusal(tokenizer, "its BPE has neither a ByteLevel pre_tokenizer nor byte_fallback")
    return pieces.from_json(tokenizer, written)


def _added_tokens(tokenizer: Tokenizer, converted: Converted) -> dict[int, Token]:
    """Returns the tokens that are found whole in a text. llama.cpp prints no CONTROL token.

    The tags of parallel_threads are therefore ordinary text to it.
    """
    tokens, fussy = {}, []
    for text, token in tokenizer.added_tokens.items():
        known = converted.tokens.get(token.id or 0, Token("", TokenType.UNUSED))
        # Gemma lists its runs of spaces. The merges make them, and they must print as spaces.
        is_spaces = known.text and not token.special and not text.strip(pieces.SPACE)
        if known.kind == TokenType.UNKNOWN or is_spaces:
            continue
        is_hidden = token.special and text not in tokenizer.added
        tokens[token.id or 0] = Token(
            text, TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED, known.score
        )
        if token.lstrip or token.rstrip or token.single_word:
            fussy.append(text)
    if fussy:
        log.warning(
            f"llama.cpp ignores lstrip, rstrip and single_word, so text beside {shorten(fussy)} "
            "may get other tokens there"
        )
    return tokens


def _listed(tokens: dict[int, Token], size: int) -> list[Token]:
    """Returns a token for each row of the embedding. llama.cpp wants their texts to differ."""
    listed, seen = [], {""}
    for number in range(size):
        token = tokens.get(number, Token(""))
        if token.text in seen:
            token = Token(f"<|unused row {number}|>", TokenType.UNUSED)
        seen.add(token.text)
        listed.append(token)
    return listed


def _special_ids(tokenizer: Tokenizer, stops: Sequence[int]) -> dict[str, Any]:
    """Returns which tokens begin and end a text. Templates write the first of each."""
    bos, eos = tokenizer.vocabulary.bos, tokenizer.vocabulary.eos
    ends = list(dict.fromkeys(x for x in (eos, *stops[::-1]) if x is not None))
    if not ends:
        log.warning("The tokenizer has no end token, so llama.cpp takes a token of its own choice")
    if others := ends[len(_ENDS) :]:
        log.warning(
            f"GGUF has room for {len(_ENDS)} end tokens, so llama.cpp may not stop at "
            + shorten(list(map(tokenizer.name, others)))
        )
    ids: dict[str, Any] = dict(zip(_ENDS, ends, strict=False))
    if first := [x for x in (bos, *ends) if x is not None]:
        ids["bos_token_id"] = first[0]  # Without one, llama.cpp takes token 11 for it.
    if (pad := tokenizer.special.get(tokenizer.settings.named.get("pad_token") or "")) is not None:
        ids["padding_token_id"] = pad
    adds_bos, chat = bool(len(tokenizer.prefix)), chat_probe(tokenizer)
    if adds_bos and chat and not chat.startswith(name := tokenizer.name(bos)):
        log.warning(
            f"llama.cpp puts {name} before every prompt or before none, and the chat template "
            "writes none. So the file asks for none: start a plain prompt with it yourself"
        )
        adds_bos = False
    return ids | {"add_bos_token": adds_bos, "add_eos_token": False}


def _templates(tokenizer: Tokenizer) -> dict[str, Any]:
    sources = {re.sub(r"\W", "_", x, flags=re.A): y for x, y in tokenizer.template_sources.items()}
    found: dict[str, Any] = {}
    if default := sources.pop("default", ""):
        found["tokenizer.chat_template"] = default
    if sources:
        found["tokenizer.chat_templates"] = list(sources)
    return found | {f"tokenizer.chat_template.{name}": text for name, text in sources.items()}
