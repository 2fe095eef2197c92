"""Tokenizers: bytes, SentencePiece, tiktoken and Hugging Face."""

import base64
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from maxtext.data.readers.documents import LFS_POINTER
from maxtext.errors import UserError
from maxtext.io import hub, storage

if TYPE_CHECKING:
    from maxtext.data.text.templates import Template

_TEMPLATE_FILE = "chat_template.jinja"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# A tiktoken file holds only merges. As in MaxText, the special tokens and pattern are Llama 3's.
_TIKTOKEN_SPECIAL_TOKENS = 256
_TIKTOKEN_NAMES = {
    "begin_of_text": 0,
    "end_of_text": 1,
    "start_header_id": 6,
    "end_header_id": 7,
    "eom_id": 8,
    "eot_id": 9,
    "python_tag": 10,
}
TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    """Which tokenizer to load, and which tokens to add to it and to documents."""

    kind: str
    path: str = ""
    add_bos: bool = True
    add_eos: bool = True
    hub_token: str = dataclasses.field(default="", repr=False)
    chat_template: str = ""  # If set, it replaces the tokenizer's own.
    added: tuple[str, ...] = ()  # Special tokens, which get new ids unless it has them.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A loaded tokenizer of any library, behind one interface."""

    size: int
    bos: int | None
    eos: int | None
    encode: Callable[[list[str]], Sequence[Any]]  # Uses all cores, and adds no BOS or EOS.
    decode: Callable[[list[int]], str]
    # The ids of special tokens, by their text.
    special: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Registers more special tokens, if `encode` itself recognises special tokens. Otherwise it is
    # None, and `Tokenizer` splits the text at them, which may change the token that follows.
    add: Callable[[list[str]], Any] | None = None


class Tokenizer:
    """Encodes and decodes text, with BOS, EOS, added special tokens and a chat template.

    `prefix` and `suffix` are the ids put around each document, [0] or [1] each. `size` includes the
    added tokens that are `new`. `special` and `added` map a token's text to its id.
    """

    def __init__(self, config: TokenizerConfig) -> None:
        self.config, self.files = config, _read_files(config)
        files = [content for name, content in self.files.items() if name != _TEMPLATE_FILE]
        try:
            self.vocabulary = vocabulary = _LOADERS[config.kind](*files)
        except Exception as error:  # Each library has errors of its own, some of them bare.
            raise UserError(
                f"tokenizer_path={config.path} is not a {config.kind} tokenizer "
                f"({str(error)[:100]}); tokenizer_type may be {', '.join(_LOADERS)}"
            ) from None
        first = [vocabulary.bos] if config.add_bos and vocabulary.bos is not None else []
        last = [vocabulary.eos] if config.add_eos and vocabulary.eos is not None else []
        self.prefix, self.suffix = np.array(first, np.int32), np.array(last, np.int32)
        new = [text for text in config.added if text not in vocabulary.special]
        self.new = {text: vocabulary.size + index for index, text in enumerate(new)}
        self.size, self.special = vocabulary.size + len(new), {**vocabulary.special, **self.new}
        if vocabulary.add:
            vocabulary.add(new)
        self.added = {text: self.special[text] for text in config.added}
        self._names = {number: text for text, number in self.special.items()}
        # Equal fingerprints mean equal tokens, wherever the file lies.
        content = f"{config.kind} {first} {last}{''.join(new)}".encode() + b"".join(files[:1])
        self.fingerprint = _digest(content)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Returns the ids of each text between `prefix` and `suffix`: int32 [tokens]."""
        first, last = self.prefix, self.suffix
        encoded = (
            self._split(texts, self.new)
            if self.new and not self.vocabulary.add
            else self.vocabulary.encode(texts)
        )
        return [
            np.concatenate([first, ids, last], dtype=np.int32, casting="unsafe") for ids in encoded
        ]

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, with special tokens recognised and no BOS or EOS added."""
        return self._split(texts, {} if self.vocabulary.add else self.special)

    def _split(self, texts: list[str], special: Mapping[str, int]) -> list[list[int]]:
        """Returns the ids of each text, encoding separately the pieces between `special` tokens."""
        pattern = f"({'|'.join(map(re.escape, special)) or '(?!)'})"
        splits = [re.split(pattern, text) for text in texts]
        encoded = iter(self.vocabulary.encode([part for parts in splits for part in parts[::2]]))
        return [
            [
                int(token)
                for index, part in enumerate(parts)
                for token in ([special[part]] if index % 2 else next(encoded))
            ]
            for parts in splits
        ]

    def name(self, token: int | None) -> str:
        """Returns a special token's text, "<ID>" for an id beyond the vocabulary, and else ""."""
        if token is None:
            return ""
        if name := self._names.get(token):
            return name
        return f"<{token}>" if token >= self.size else ""

    def show(self, ids: list[int]) -> str:
        """Returns the decoded text, with the special tokens spelled out."""
        return "".join(
            name * len(list(run)) if name else self.vocabulary.decode(list(run))
            for name, run in itertools.groupby(ids, self.name)
        )

    @functools.cached_property
    def template_source(self) -> str:
        """The chat template's Jinja source: the config's, else the tokenizer's own, else ""."""
        own = self.files.get(_TEMPLATE_FILE) or self.files.get("tokenizer_config.json")
        return self.config.chat_template or (find_template(own.decode("utf-8-sig")) if own else "")

    @functools.cached_property
    def template(self) -> "Template | None":
        """The compiled chat template, or None if there is none."""
        from maxtext.data.text.templates import Template  # Loads Jinja.

        bos, eos = self.name(self.vocabulary.bos), self.name(self.vocabulary.eos)
        return Template(self.template_source, bos, eos) if self.template_source else None

    @functools.cached_property
    def vocabulary_digest(self) -> str:
        """A hash of every id's text. Where it is equal, two models' logits can be compared."""
        texts = [self.name(token) or self.vocabulary.decode([token]) for token in range(self.size)]
        # Tokens that are parts of characters all decode alike, so sample characters are encoded.
        characters = map(chr, [*range(128, 2048), *range(2048, 0xD800, 61), 0xFF21, 0x1F600])
        spellings = [list(map(int, ids)) for ids in self.vocabulary.encode(list(characters))]
        return _digest(json.dumps([texts, spellings]).encode())

    @property
    def template_fingerprint(self) -> str:
        """A hash of the chat template and of the BOS and EOS that it may write."""
        return _digest(
            f"{self.template_source} {self.vocabulary.bos} {self.vocabulary.eos}".encode()
        )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def find_template(content: str) -> str:
    """Returns the chat template in a file's content, or "" if it has none.

    The file is either Jinja, or JSON with one template or a list of named ones.
    """
    try:
        found = json.loads(content).get("chat_template") or ""
        return (
            found
            if isinstance(found, str)
            else {t["name"]: t["template"] for t in found}["default"]
        )
    except (ValueError, AttributeError, RecursionError):
        return content
    except (KeyError, TypeError):
        return ""


def load_tokenizer(config: TokenizerConfig, vocab_size: int) -> Tokenizer | None:
    """Returns the config's tokenizer, or None if it names none, as for data of token ids.

    Raises UserError if the tokenizer has more than `vocab_size` tokens.
    """
    if config.kind != "bytes" and not config.path:
        return None
    tokenizer = Tokenizer(config)
    if (size := tokenizer.vocabulary.size) > vocab_size:
        raise UserError(
            f"vocab_size={vocab_size} is smaller than the tokenizer's {size} tokens; "
            f"set vocab_size={size} or more"
        )
    return tokenizer


def _read_files(config: TokenizerConfig) -> dict[str, bytes]:
    """Returns the contents of the tokenizer's files, by their names in a Hugging Face folder."""
    if config.kind == "bytes":
        return {}
    path = storage.absolute(config.path)
    names = ["tokenizer.json", "tokenizer_config.json", "config.json", _TEMPLATE_FILE]
    if config.kind != "huggingface":
        names = ["tokenizer.model"]
        paths = [f"{path}/tokenizer.model" if storage.is_folder(path) else path]
    elif storage.is_folder(path):
        paths = [f"{path}/{name}" for name in names]
    elif storage.exists(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", config.path):
        paths = [path] + [f"{os.path.dirname(path)}/{name}" for name in names[1:]]
    else:
        found = hub.download(config.path, names, config.hub_token)
        names, paths = list(found), list(found.values())
    if not storage.exists(paths[0]):
        raise UserError(
            f"tokenizer_path: there is no file {paths[0]}. No tokenizer is bundled: "
            "give the path of yours, or set tokenizer_type=bytes"
        )
    files = {n: storage.read(p) for n, p in zip(names, paths, strict=True) if storage.exists(p)}
    if files[names[0]].startswith(LFS_POINTER):
        raise UserError(f"tokenizer_path: {paths[0]} is a Git LFS pointer; run `git lfs pull`")
    return files


def _bytes() -> Vocabulary:
    # UTF-8 never uses its last two values, so they can mark the ends of a document.
    return Vocabulary(
        size=256,
        bos=254,
        eos=255,
        encode=lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts],
        decode=lambda ids: bytes(i for i in ids if i < 254).decode(errors="replace"),
        special={"<bos>": 254, "<eos>": 255},
    )


def _sentencepiece(model: bytes) -> Vocabulary:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)
    bos, eos = (i if i >= 0 else None for i in (processor.bos_id(), processor.eos_id()))
    return Vocabulary(
        processor.vocab_size(),
        bos,
        eos,
        encode=lambda texts: processor.encode(texts, num_threads=CORES, return_type="numpy"),
        decode=processor.decode,
        special={processor.id_to_piece(i): i for i in (bos, eos) if i is not None},
    )


def _tiktoken(model: bytes) -> Vocabulary:
    import tiktoken

    pairs = (line.split() for line in model.splitlines() if line)
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("it lacks a token for some byte")
    encoding = tiktoken.Encoding(
        "file", pat_str=TIKTOKEN_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    return Vocabulary(
        size=len(ranks) + _TIKTOKEN_SPECIAL_TOKENS,
        bos=len(ranks),
        eos=len(ranks) + 1,
        encode=lambda texts: encoding.encode_ordinary_batch(texts, num_threads=CORES),
        decode=lambda ids: encoding.decode([i for i in ids if i < len(ranks)]),
        special={f"<|{name}|>": len(ranks) + i for name, i in _TIKTOKEN_NAMES.items()},
    )


def _huggingface(model: bytes, *settings: bytes) -> Vocabulary:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
    # The file may ask for either, and would then cut or pad documents unseen.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def special(name: str) -> int | None:
        """Returns the id of "bos_token" or "eos_token", or None.

        tokenizer_config.json gives its text, where null means none. Failing that, config.json gives
        its id.
        """
        for keys in map(json.loads, settings):
            if name in keys:
                token = keys[name]["content"] if isinstance(keys[name], dict) else keys[name]
                return tokenizer.token_to_id(token) if token else None
            if keys.get(f"{name}_id") is not None:
                return int(np.ravel(keys[f"{name}_id"])[0])
        return None

    def encode(texts: list[str]) -> list[list[int]]:
        return [text.ids for text in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    size = max(tokenizer.get_vocab().values()) + 1
    bos, eos = special("bos_token"), special("eos_token")
    named = [i for i in (*tokenizer.get_added_tokens_decoder(), bos, eos) if i is not None]
    texts = {text: i for i in named if (text := tokenizer.id_to_token(i))}
    return Vocabulary(size, bos, eos, encode, tokenizer.decode, texts, tokenizer.add_special_tokens)


_LOADERS: dict[str, Callable[..., Vocabulary]] = {
    "bytes": _bytes,
    "sentencepiece": _sentencepiece,
    "tiktoken": _tiktoken,
    "huggingface": _huggingface,
}
