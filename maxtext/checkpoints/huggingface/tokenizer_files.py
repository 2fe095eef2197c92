"""Any of our tokenizers as the files that transformers loads."""

import base64
import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from maxtext.data.tokenizers import TIKTOKEN_PATTERN, Tokenizer


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    kind, vocabulary = tokenizer.config.kind, tokenizer.vocabulary
    settings = json.loads(tokenizer.files.get("tokenizer_config.json", "{}"))
    settings |= {
        "bos_token": tokenizer.name(vocabulary.bos) or None,
        "eos_token": tokenizer.name(vocabulary.eos) or None,
    }
    added = settings.setdefault("added_tokens_decoder", {})
    added |= {str(i): {"content": text, "special": True} for text, i in tokenizer.new.items()}
    files = {}
    if template := tokenizer.template_source:
        settings["chat_template"], files["chat_template.jinja"] = template, template.encode()
    if kind == "sentencepiece":
        files["tokenizer.model"] = tokenizer.files["tokenizer.model"]
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": tokenizer.config.add_bos}
    else:
        settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
        model = _from_json(tokenizer) if kind == "huggingface" else _byte_level(tokenizer)
        model.add_special_tokens(list(tokenizer.new))
        files["tokenizer.json"] = model.to_str().encode()
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _from_json(tokenizer: Tokenizer) -> Any:
    return tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode("utf-8-sig"))


def _byte_level(tokenizer: Tokenizer) -> Any:
    """The ranks of a tiktoken file as merges. The byte tokenizer is the case with none."""
    ranks = {bytes([byte]): byte for byte in range(254)}
    if lines := tokenizer.files.get("tokenizer.model", b"").split():
        ranks = dict(zip(map(base64.b64decode, lines[::2]), map(int, lines[1::2]), strict=True))
    # Printable bytes stand for themselves, and the others for the characters from 256 on.
    alphabet = set(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    hidden = {byte: 256 + i for i, byte in enumerate(b for b in range(256) if b not in alphabet)}
    spelled = {token: token.decode("latin-1").translate(hidden) for token in ranks}
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    pairs = [(left, right) for left, right in splits if left in ranks and right in ranks]
    pairs.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    merges = [(spelled[left], spelled[right]) for left, right in pairs]
    vocabulary = {spelled[token]: rank for token, rank in ranks.items()}
    model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(TIKTOKEN_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer, model.decoder = (
        pre_tokenizers.Sequence([split, as_bytes]),
        decoders.ByteLevel(),
    )
    specials = range(len(ranks), tokenizer.vocabulary.size)
    model.add_special_tokens([tokenizer.name(i) or f"<|reserved_{i}|>" for i in specials])
    for first in tokenizer.ends[0].tolist():
        name = tokenizer.name(first)
        model.post_processor = tokenizers.processors.TemplateProcessing(
            single=[name, "$A"], special_tokens=[(name, first)]
        )
    return model
