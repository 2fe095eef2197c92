"""Converts any of our tokenizers to the files that transformers loads."""

import base64
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from maxtext.data.text.added_tokens import AddedToken
from maxtext.data.text.tokenizer_folder import TOOL_TEMPLATE_FILE
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.data.text.vocabularies import TIKTOKEN_PATTERN

log = logging.getLogger(__name__)
_SPACE = "▁"  # As SentencePiece spells it.
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}
_PROBES = ["The cat's 1024 naïve ﬁsh, 猫 😀.", "  a   b\n\n\tc ", "if x:\n        y()"]


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Returns the content, by file name, of a folder that `AutoTokenizer` can load."""
    kind, vocabulary = tokenizer.config.kind, tokenizer.vocabulary
    settings = tokenizer.settings.config | tokenizer.template_tokens
    settings |= {
        "bos_token": tokenizer.name(vocabulary.bos) or None,
        "eos_token": tokenizer.name(vocabulary.eos) or None,
        "added_tokens_decoder": {str(t.id): t.settings() for t in _added_tokens(tokenizer)},
    }
    settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    files = {}
    if sources := tokenizer.template_sources:
        named = [{"name": name, "template": source} for name, source in sources.items()]
        settings["chat_template"] = sources["default"] if list(sources) == ["default"] else named
        files = {_TEMPLATE_FILES[n]: sources[n].encode() for n in _TEMPLATE_FILES if n in sources}
    if kind == "sentencepiece":
        files["tokenizer.model"] = tokenizer.files["tokenizer.model"]
    if kind == "huggingface":
        model = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode("utf-8-sig"))
        _add_tokens(model, tokenizer)
    else:
        model = _converted(tokenizer)
    files["tokenizer.json"] = model.to_str().encode()
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _added_tokens(tokenizer: Tokenizer) -> list[AddedToken]:
    return sorted(tokenizer.added_tokens.values(), key=lambda token: token.id or 0)


def _add_tokens(model: Any, tokenizer: Tokenizer) -> None:
    """Adds the tokens in the order of their ids, as the library numbers new ones itself."""
    model.add_tokens([tokenizers.AddedToken(**t.settings()) for t in _added_tokens(tokenizer)])


def _converted(tokenizer: Tokenizer) -> Any:
    """Returns a `tokenizers.Tokenizer` that gives the same ids, or warns that it does not."""
    model = (_pieces if tokenizer.config.kind == "sentencepiece" else _byte_level)(tokenizer)
    _add_tokens(model, tokenizer)
    for first in tokenizer.prefix.tolist():
        name = tokenizer.name(first)
        model.post_processor = tokenizers.processors.TemplateProcessing(
            single=[name, "$A"], special_tokens=[(name, first)]
        )
    for text, ours in zip(_PROBES, tokenizer.encode_marked(_PROBES), strict=True):
        if model.encode(text, add_special_tokens=False).ids != ours:
            log.warning(
                "tokenizer.json cannot express this tokenizer: it splits %r otherwise. Make token "
                "ids with %s itself",
                text,
                tokenizer.config.path,
            )
            break
    return model


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Returns every way to make a token of two others, in the order in which BPE tries them.

    Among equal ranks, such as Llama 2's runs of spaces, SentencePiece takes the leftmost, so the
    run that has begun goes on growing.
    """
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    pairs = [(left, right) for left, right in splits if left in ranks and right in ranks]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))


def _pieces(tokenizer: Tokenizer) -> Any:
    """Converts a SentencePiece model, with its own normalisation.

    Given only the model file, transformers would assume Llama's settings, and make other ids.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    source = ModelProto.FromString(tokenizer.files["tokenizer.model"])
    trainer, rules, pieces = source.trainer_spec, source.normalizer_spec, source.pieces
    if trainer.model_type == trainer.BPE:
        ids = {x.piece: i for i, x in enumerate(pieces)}
        merges = _merges({x.piece: -x.score for x in pieces if x.type == x.NORMAL})
        inner: models.Model = models.BPE(
            ids,
            merges,
            unk_token=pieces[trainer.unk_id].piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=any(x.type == x.USER_DEFINED for x in pieces),
        )
    else:
        scores = [(x.piece, x.score) for x in pieces]
        inner = models.Unigram(scores, trainer.unk_id, trainer.byte_fallback)
    model, steps = tokenizers.Tokenizer(inner), list[Any]()
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    splits = list[Any]()
    if scheme := tokenizer.prepend_scheme:
        splits.append(pre_tokenizers.Metaspace(_SPACE, scheme, split=False))
    elif rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    model.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    if whole := sorted((x.piece for x in pieces if x.type == x.USER_DEFINED), key=len)[::-1]:
        pattern = Regex("|".join(map(re.escape, whole)))
        splits.append(pre_tokenizers.Split(pattern, "isolated"))
    model.pre_tokenizer = pre_tokenizers.Sequence(splits)
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    model.decoder = decoders.Sequence([*back, decoders.Strip(" ", int(rules.add_dummy_prefix), 0)])
    return model


def _byte_level(tokenizer: Tokenizer) -> Any:
    """Converts a tiktoken file's ranks to merges. The byte tokenizer is the case with no merge."""
    ranks = {bytes([byte]): byte for byte in range(254)}
    if lines := tokenizer.files.get("tokenizer.model", b"").split():
        ranks = dict(zip(map(base64.b64decode, lines[::2]), map(int, lines[1::2]), strict=True))
    # Printable bytes stand for themselves, and the others for the characters from 256 on.
    alphabet = set(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    hidden = {byte: 256 + i for i, byte in enumerate(b for b in range(256) if b not in alphabet)}
    ids = {token.decode("latin-1").translate(hidden): rank for token, rank in ranks.items()}
    model = tokenizers.Tokenizer(models.BPE(ids, _merges(ids), ignore_merges=True))
    split = pre_tokenizers.Split(Regex(TIKTOKEN_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    model.decoder = decoders.ByteLevel()
    specials = range(len(ranks), tokenizer.vocabulary.size)
    model.add_special_tokens([tokenizer.name(i) or f"<|reserved_{i}|>" for i in specials])
    return model
