"""Converts SentencePiece tokenizers, as in Llama 2, Mistral and Gemma, for GGUF.

The source is either a SentencePiece model or a tokenizer.json that was made from one.
"""

import itertools
import logging
import re
from collections.abc import Callable
from typing import Any

from gguf import TokenType

from maxtext.checkpoints.gguf.tokens import PROBES, Converted, Token, chat_probe, refusal
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import shorten

SPACE = "▁"
_NEVER = -1e9  # The score of a token that no merge makes.
log = logging.getLogger(__name__)


def from_model(tokenizer: Tokenizer) -> Converted:
    """Converts a SentencePiece model. GGUF numbers the kinds of token as it does."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    source = ModelProto.FromString(tokenizer.files["tokenizer.model"])
    trainer, rules = source.trainer_spec, source.normalizer_spec
    tokens = {i: Token(x.piece, TokenType(x.type), x.score) for i, x in enumerate(source.pieces)}
    metadata = {"unknown_token_id": trainer.unk_id}
    is_unigram = trainer.model_type == trainer.UNIGRAM
    unsupported = {
        "is neither bpe nor unigram": not is_unigram and trainer.model_type != trainer.BPE,
        "has treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "is unigram with byte_fallback": is_unigram and trainer.byte_fallback,
        "is BPE without byte_fallback": not is_unigram and not trainer.byte_fallback,
        f"is BPE with normalization_rule_name={rules.name}": not is_unigram
        and rules.precompiled_charsmap,
        "is BPE with remove_extra_whitespaces": not is_unigram and rules.remove_extra_whitespaces,
    }
    if causes := [cause for cause, applies in unsupported.items() if applies]:
        raise refusal(tokenizer, f"this SentencePiece model {causes[0]}")
    if not is_unigram:
        # llama.cpp finds these before it replaces the spaces.
        whole = {i: x for i, x in tokens.items() if x.kind == TokenType.USER_DEFINED}
        tokens |= {i: Token(x.text.replace(SPACE, " "), x.kind) for i, x in whole.items()}
        return _as_bpe(tokenizer, tokens, metadata)
    metadata |= {
        "model": "t5",
        "add_space_prefix": rules.add_dummy_prefix,
        "remove_extra_whitespaces": rules.remove_extra_whitespaces,
    }
    if rules.precompiled_charsmap:
        metadata["precompiled_charsmap"] = rules.precompiled_charsmap
    return Converted(tokens, metadata)


def from_json(tokenizer: Tokenizer, written: dict[str, Any]) -> Converted:
    """Converts BPE with byte_fallback. The order of its merges gives the scores."""
    bpe, scores = written["model"], dict[str, float]()
    for rank, pair in enumerate(bpe["merges"]):
        scores.setdefault("".join(pair), -float(rank))
    tokens = {}
    for text, number in bpe["vocab"].items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        kind = TokenType.UNKNOWN if text == bpe["unk_token"] else kind
        tokens[number] = Token(text, kind, scores.get(text, _NEVER))
    unknown = bpe["vocab"].get(bpe["unk_token"])
    return _as_bpe(tokenizer, tokens, {} if unknown is None else {"unknown_token_id": unknown})


def _as_bpe(tokenizer: Tokenizer, tokens: dict[int, Token], metadata: dict[str, Any]) -> Converted:
    """Finds whether llama.cpp should put a space before a text, and checks the ids that it gives.

    It puts one after every added token too, or nowhere. Where this tokenizer does neither, its
    conversations decide.
    """
    encode = _encoder(tokenizer, tokens)

    def fitting(*texts: str) -> list[bool]:
        ours = tokenizer.encode_marked(list(texts))
        return [space for space in (True, False) if [encode(x, space) for x in texts] == ours]

    if not (for_text := fitting(*PROBES)):
        text = next((text for text in PROBES if not fitting(text)), PROBES[0])
        raise refusal(tokenizer, f"it splits {shorten(text)} unlike SentencePiece's BPE")
    for_chat = fitting(chat) if (chat := chat_probe(tokenizer)) else for_text
    space = next(x for x in (*for_text, *for_chat) if x in (for_chat or for_text))
    if space not in for_text or not for_chat:
        what = "A plain prompt" if for_chat else "A conversation"
        log.warning(
            f"{what} gets slightly other tokens in llama.cpp, which adds a space both at the start "
            "and after each special token, or at neither. Its server also takes token ids"
        )
    return Converted(tokens, metadata | {"model": "llama", "add_space_prefix": space})


def _encoder(tokenizer: Tokenizer, tokens: dict[int, Token]) -> Callable[[str, bool], list[int]]:
    """Returns a function that encodes a short text as llama.cpp will, with a space or without."""
    ids = {token.text: number for number, token in tokens.items()}
    whole = {x.text: i for i, x in tokens.items() if x.kind == TokenType.USER_DEFINED}
    whole |= tokenizer.special

    def merged(text: str) -> list[int]:
        parts = list(text)
        while pairs := [
            (-tokens[ids[left + right]].score, at)
            for at, (left, right) in enumerate(itertools.pairwise(parts))
            if left + right in ids
        ]:
            _, at = min(pairs)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        spelled = ([x] if x in ids else [f"<0x{b:02X}>" for b in x.encode()] for x in parts)
        return [ids.get(piece, -1) for own in spelled for piece in own]

    def encode(text: str, space: bool) -> list[int]:
        if found := max((token for token in whole if token in text), key=len, default=""):
            before, _, after = text.partition(found)
            return [*encode(before, space), whole[found], *encode(after, space)]
        return merged((" " * space + text).replace(" ", SPACE)) if text else []

    return encode
