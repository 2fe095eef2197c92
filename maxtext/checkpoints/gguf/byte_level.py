"""Converts byte-level BPE tokenizers, as in GPT-2, Llama 3, Qwen and tiktoken, for GGUF.

llama.cpp reads no pattern from the file. It has its own list, from which the file picks one by
name. So the name is found by splitting some texts with the tokenizer, and with each of that list.
"""

import logging
import unicodedata
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from maxtext.checkpoints.gguf.tokens import PROBES, Converted, Token, refusal
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.data.text.vocabularies import TIKTOKEN_PATTERN
from maxtext.errors import shorten

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_case(ending: str, digits: str) -> str:
    """Returns a pattern that also starts a word at each capital."""
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{x}{_LOWER}{y}{ending}" for x, y in ("*+", "+*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# By llama.cpp's names: the patterns that split a text, one after the other.
PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [TIKTOKEN_PATTERN],
    "dbrx": [TIKTOKEN_PATTERN],
    "qwen2": [TIKTOKEN_PATTERN.replace("{1,3}", "")],
    "qwen35": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
    ],
    "tekken": [_by_case("", r"\p{N}")],
    "gpt-4o": [_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
    "deepseek-coder": [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}",
    ],
}
# With these, a word that is a token is taken whole, whatever the merges would make of it.
IGNORES_MERGES = "llama-bpe", "tekken"
_NO_MERGE = "<none> <none>"  # The list may not be empty.
log = logging.getLogger(__name__)


def pre_tokenizer(name: str) -> Any:
    """Returns the pre-tokenizer that splits texts as llama.cpp's of this name does."""
    splits = [pre_tokenizers.Split(tokenizers.Regex(x), "isolated") for x in PATTERNS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, as_bytes])


def convert(tokenizer: Tokenizer, model: Any, written: dict[str, Any]) -> Converted:
    """Converts a `tokenizers.Tokenizer`, whose tokenizer.json is `written`."""
    bpe = written["model"]
    merges = [" ".join(pair) for pair in bpe["merges"]]
    _check_normalizer(tokenizer, model, written)
    words = _words(model.pre_tokenizer)
    if not (names := [name for name in PATTERNS if _words(pre_tokenizer(name)) == words]):
        raise refusal(
            tokenizer,
            f"its pre_tokenizer, {shorten(written['pre_tokenizer'], 200)}, splits text unlike any "
            f"of {', '.join(PATTERNS)}",
        )
    alike = [name for name in names if (name in IGNORES_MERGES) == bpe["ignore_merges"]]
    if not alike:
        _warn_of_unreachable_tokens(model, bpe, names[0])
    tokens = {number: Token(text) for text, number in bpe["vocab"].items()}
    name = (alike or names)[0]
    return Converted(tokens, {"model": "gpt2", "pre": name, "merges": merges or [_NO_MERGE]})


def _words(splitter: Any) -> list[list[str]]:
    return [[word for word, _ in splitter.pre_tokenize_str(text)] for text in PROBES]


def _check_normalizer(tokenizer: Tokenizer, model: Any, written: dict[str, Any]) -> None:
    """llama.cpp has none. NFC is let pass, as Qwen has it and nearly all text is in that form."""
    text = f" {' '.join(PROBES)} e\u0301 "
    normalized = model.normalizer.normalize_str(text) if model.normalizer else text
    if normalized == unicodedata.normalize("NFC", text):
        log.info("llama.cpp does not normalise text as this tokenizer does: give it text in NFC")
    elif normalized != text:
        raise refusal(tokenizer, f"it has the normalizer {shorten(written['normalizer'], 200)}")


def _warn_of_unreachable_tokens(model: Any, bpe: dict[str, Any], name: str) -> None:
    """Warns if it matters that llama.cpp's pre-tokenizer differs from ours in ignore_merges."""
    merging = tokenizers.models.BPE(bpe["vocab"], list(map(tuple, bpe["merges"])))
    added = model.get_added_tokens_decoder()
    ordinary = (text for text, number in bpe["vocab"].items() if number not in added)
    if others := [text for text in ordinary if len(merging.tokenize(text)) > 1]:
        log.warning(
            f"This tokenizer has ignore_merges={bpe['ignore_merges']}, unlike llama.cpp's {name}, "
            f"so {len(others)} words get other tokens there, such as {shorten(others[0])}"
        )
