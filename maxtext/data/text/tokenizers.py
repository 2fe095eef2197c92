"""A tokenizer: a library's vocabulary, with the added tokens and chat templates of its folder."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from maxtext.data.text import splicing, tokenizer_folder, vocabularies
from maxtext.data.text.added_tokens import AddedToken, Splitter
from maxtext.data.text.vocabularies import CORES as CORES
from maxtext.data.text.vocabularies import Vocabulary
from maxtext.errors import UserError, shorten

if TYPE_CHECKING:
    from maxtext.data.text.templates import Template

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    """Which tokenizer to load, and which tokens to add to it and to documents."""

    kind: str
    path: str = ""
    add_bos: bool = True
    add_eos: bool = True
    hub_token: str = dataclasses.field(default="", repr=False)
    chat_template: str = ""  # If set, it replaces the tokenizer's own. See `find_templates`.
    added: tuple[str, ...] = ()  # Special tokens, which get new ids unless it has them.


class Tokenizer:
    """Encodes and decodes text, with BOS, EOS, added tokens and chat templates.

    Attributes:
      files: the content of each file that was read. A folder of them loads the same tokenizer.
      vocabulary: the model file's tokens, and those that only the files beside it list.
      added_tokens: every token that is found whole in a text, by its text.
      special: the id of each of those.
      added: the id of each token in `config.added`.
      new: those of them that the files lack. `size` includes them.
      prefix, suffix: the ids put around each document, [0] or [1] each.
      fingerprint: a hash of the model file, BOS, EOS and `new`, which checkpoints record.
    """

    def __init__(self, config: TokenizerConfig, vocab_size: float = math.inf) -> None:
        self.config = config
        self.files = tokenizer_folder.read_files(config.kind, config.path, config.hub_token)
        self.settings = tokenizer_folder.read_settings(self.files, config.path)
        model = self.files.get(tokenizer_folder.model_file(config.kind), b"")
        # The vocabulary grows for `config.added`, so then there is room for all.
        room = math.inf if config.added else vocab_size
        self._base = base = _load(config, model)
        spare: list[AddedToken] = []
        if base.size > room and (spare := self._spare_tokens(room)):
            self._base = base = _load(config, vocabularies.without_added(model, spare))
        listed = self._listed_tokens(room, spare)
        known = {token.content: token for token in (*base.control, *base.special, *listed)}
        size = max([base.size, *(1 + (token.id or 0) for token in listed)])
        new = [text for text in config.added if text not in known]
        self.new = {text: size + index for index, text in enumerate(new)}
        tags = [AddedToken(*token) for token in self.new.items()]
        self.size, self.added_tokens = size + len(new), known | {tag.content: tag for tag in tags}
        self.special = {text: token.id or 0 for text, token in self.added_tokens.items()}
        self.added = {text: self.special[text] for text in config.added}
        self._names = {number: text for text, number in self.special.items()}
        bos, eos = self._named("bos_token", base.bos), self._named("eos_token", base.eos)
        self.vocabulary = dataclasses.replace(base, size=size, bos=bos, eos=eos)
        first = [bos] if config.add_bos and bos is not None else []
        last = [eos] if config.add_eos and eos is not None else []
        self.prefix, self.suffix = np.array(first, np.int32), np.array(last, np.int32)
        if base.add:
            base.add([*listed, *tags])
        # As in MaxText, SentencePiece and tiktoken take "</s>" in a document for ordinary text.
        found = [token for token in listed if base.add or (token.id or 0) >= base.size]
        self._in_documents = [*found, *tags]
        self._changes = [dataclasses.astuple(token) for token in [*found, *spare]]
        identity = f"{config.kind} {first} {last}{''.join(new)}"
        self.fingerprint = _digest(identity.encode() + model)

    def _spare_tokens(self, vocab_size: float) -> list[AddedToken]:
        """Returns the tokens of a tokenizer.json past the vocabulary, if text can do without them.

        Gemma 3's tokenizer ends with a token for images, for which its text models have no row.
        """
        base, settings = self._base, self.settings
        beyond = [token for token in base.special if (token.id or 0) >= vocab_size]
        used = " ".join([*filter(None, settings.named.values()), *settings.templates.values()])
        are_all_added = base.add and len(beyond) == base.size - vocab_size
        return beyond if are_all_added and not any(x.content in used for x in beyond) else []

    def _listed_tokens(self, vocab_size: float, spare: list[AddedToken]) -> list[AddedToken]:
        """Returns the added tokens that only the files beside the model list, with their ids.

        As in transformers, those that the model lacks are numbered on from its last token.
        """
        base, path = self._base, self.config.path
        seen = {token.content for token in base.special} | {""}
        listed, next_id = [], base.size
        for token in [*spare, *self.settings.listed]:
            if token.content in seen:
                continue
            seen.add(token.content)
            number = token.id if token.id in base.reserved else base.find(token.content)
            if number is None:
                number, next_id = next_id, next_id + 1
            if token.id not in (None, number):
                log.warning(
                    f"{path} lists {token.content!r} as token {token.id}, but its id is {number}, "
                    "as it is in transformers"
                )
            listed.append(dataclasses.replace(token, id=number))
        room = max(vocab_size, base.size)
        if beyond := [token.content for token in listed if (token.id or 0) >= room]:
            log.warning(
                f"vocab_size={vocab_size} has no room for the added tokens {shorten(beyond, 200)} "
                f"of {path}, so they are spelled out in pieces. They need vocab_size={next_id}"
            )
        return [token for token in listed if token.content not in beyond]

    def _named(self, name: str, default: int | None) -> int | None:
        """Returns the id of "bos_token" or "eos_token", or None if there is none."""
        if name not in self.settings.named:
            return self.settings.named_ids.get(name, default)
        text = self.settings.named[name]
        return self.special.get(text, default) if text else None

    @property
    def cache_key(self) -> str:
        """A hash that is equal only where documents get equal tokens, wherever the files lie."""
        if not self._changes:
            return self.fingerprint
        return _digest(f"{self.fingerprint} {self._changes}".encode())

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Returns each text's int32 ids, with the beginning and end tokens that training adds."""
        bare = [self.without_eos(self.without_bos(text)) for text in texts]
        return [
            np.concatenate([self.prefix, *pieces, self.suffix], dtype=np.int32, casting="unsafe")
            for pieces in splicing.encode_any_length(self._encode_documents, bare)
        ]

    def encode_start(self, text: str) -> list[int]:
        """Returns the ids of a document that starts with this text, to be continued."""
        return self.prefix.tolist() + self.encode_marked([self.without_bos(text)])[0]

    def without_bos(self, text: str) -> str:
        """Returns the text without a BOS at its start, if `prefix` would double it."""
        bos = self.name(self.vocabulary.bos) if len(self.prefix) else ""
        start = 0
        while bos and text.startswith(bos, start):
            start += len(bos)
        return text[start:]

    def without_eos(self, text: str) -> str:
        """Returns the text without an EOS at its end, if `suffix` would double it."""
        return without_ending(text, self.name(self.vocabulary.eos) if len(self.suffix) else "")

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, with special tokens recognised and no BOS or EOS added."""
        return [ids.tolist() for ids in self.marked_ids(texts)]

    def marked_ids(self, texts: list[str]) -> list[np.ndarray]:
        """Returns the ids of `encode_marked` as arrays: int32 [tokens]."""
        encoded = splicing.encode_any_length(self._encode_marked, texts)
        return [np.concatenate(pieces, dtype=np.int32, casting="unsafe") for pieces in encoded]

    def encode_rest(self, text: str) -> np.ndarray:
        """Returns the `marked_ids` of text that continues another, so no space is put before it."""
        cut = self._marked_splitter.first(text)
        (pieces,) = splicing.encode_any_length(
            lambda texts: _arrays(self._base.encode_rest(texts)), [text[:cut]]
        )
        parts = [*pieces, *self.marked_ids([text[cut:]])]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def _encode_documents(self, texts: list[str]) -> list[np.ndarray]:
        if self._base.add or not self._in_documents:
            return _arrays(self._base.encode(texts))
        return self._encode_split(texts, self._document_splitter, None)

    def _encode_marked(self, texts: list[str]) -> list[np.ndarray]:
        if self._base.add and not self.prepend_scheme:
            return _arrays(self._base.encode(texts))
        return self._encode_split(texts, self._marked_splitter, self.prepend_scheme)

    @functools.cached_property
    def _document_splitter(self) -> Splitter:
        return Splitter(self._in_documents)

    @functools.cached_property
    def _marked_splitter(self) -> Splitter:
        return Splitter(self.added_tokens.values())

    @functools.cached_property
    def prepend_scheme(self) -> str | None:
        """Which stretches between special tokens get a space before them in a conversation.

        It is "first", "always" or "never", or None to leave that to the library. SentencePiece and
        older tokenizer.json files put one before every stretch. transformers, which will serve the
        model, overrules them for Llama's kind of tokenizer, by the key `legacy`.
        """
        config, base = self.settings.config, self._base
        is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
        if not (is_llama or (self.config.kind == "sentencepiece" and self.template_sources)):
            return None
        if list(base.encode(["a"])[0]) == list(base.encode_rest(["a"])[0]):
            return None
        if config.get("add_prefix_space") is False:
            return "never"
        return "always" if config.get("legacy") else "first"

    def _encode_split(
        self, texts: list[str], splitter: Splitter, scheme: str | None
    ) -> list[np.ndarray]:
        """Returns the ids of each text, encoding separately the stretches between added tokens."""

        def gets_space(index: int, stretch: str) -> bool:
            wanted = scheme == "always" or (scheme == "first" and index == 0)
            return scheme is None or (wanted and not stretch.startswith(" "))

        splits = [splitter.split(text) for text in texts]
        stretches = [(gets_space(*pair), pair[1]) for own, _ in splits for pair in enumerate(own)]
        spaced = iter(self._base.encode([text for space, text in stretches if space]))
        others = [text for space, text in stretches if not space]
        unspaced = iter(self._base.encode_rest(others) if others else [])
        encoded = (next(spaced if space else unspaced) for space, _ in stretches)
        results = []
        for _, tokens in splits:
            parts = [next(encoded)]
            for token in tokens:
                parts += [[token.id], next(encoded)]
            results.append(np.concatenate(parts, dtype=np.int32, casting="unsafe"))
        return results

    def name(self, token: int | None) -> str:
        """Returns a special token's text, "<ID>" for an id beyond the vocabulary, and else ""."""
        if token is None:
            return ""
        if name := self._names.get(token):
            return name
        if token >= self.size:
            return f"<{token}>"
        is_end = token in (self.vocabulary.bos, self.vocabulary.eos)
        return self._base.decode([token]) if is_end else ""

    def show(self, ids: list[int]) -> str:
        """Returns the decoded text, with the special tokens spelled out."""
        return "".join(
            name * len(list(run)) if name else self.vocabulary.decode(list(run))
            for name, run in itertools.groupby(ids, self.name)
        )

    def piece(self, token: int) -> str:
        """Returns one token's text, with the space at its start that decoding it alone may hide."""
        before = self._ordinary_ids
        return self.name(token) or self.show([*before, token]).removeprefix(self.show(before))

    @functools.cached_property
    def _ordinary_ids(self) -> list[int]:
        return self.encode_marked(["a"])[0]

    @functools.cached_property
    def template_sources(self) -> dict[str, str]:
        """The chat templates' Jinja sources by name: the config's, else the tokenizer's own."""
        return tokenizer_folder.find_templates(self.config.chat_template) or self.settings.templates

    @property
    def template_source(self) -> str:
        """The chat templates as one text, which `TokenizerConfig.chat_template` takes; or ""."""
        if set(sources := self.template_sources) <= {"default"}:
            return sources.get("default", "")
        named = [{"name": name, "template": source} for name, source in sources.items()]
        return json.dumps({"chat_template": named})

    @functools.cached_property
    def templates(self) -> dict[str, "Template"]:
        """The compiled templates named "default" and "tool_use", where there are such."""
        from maxtext.data.text.templates import Template  # Loads Jinja.

        sources, tokens = self.template_sources, self.template_tokens
        used = [name for name in ("default", "tool_use") if name in sources]
        return {name: Template(sources[name], tokens) for name in used}

    @property
    def template(self) -> "Template | None":
        """The default chat template, or None if there is none."""
        return self.templates.get("default") if self.template_sources else None

    @property
    def template_tokens(self) -> dict[str, str]:
        """The special tokens that a template may write, by names such as "eos_token"."""
        named = {name: text for name, text in self.settings.named.items() if text}
        bos, eos = self.name(self.vocabulary.bos), self.name(self.vocabulary.eos)
        return named | {"bos_token": bos, "eos_token": eos}

    @property
    def template_fingerprint(self) -> str:
        """A hash of what decides a conversation's tokens, beside `cache_key`."""
        tokens = [dataclasses.astuple(token) for token in self.added_tokens.values()]
        parts = self.template_source, self.template_tokens, tokens, self.prepend_scheme
        return _digest(json.dumps(parts).encode())

    @functools.cached_property
    def vocabulary_digest(self) -> str:
        """A hash of every id's text. Where it is equal, two models' logits can be compared.

        Teacher logits store it, so the model file's own tokens are spelled as that file has them.
        """
        base = self._base
        own = {token.id: token.content for token in base.special}
        texts = [own.get(token) or base.decode([token]) for token in range(base.size)]
        texts += map(self.name, range(base.size, self.size))
        # Tokens that are parts of characters all decode alike, so sample characters are encoded.
        characters = map(chr, [*range(128, 2048), *range(2048, 0xD800, 61), 0xFF21, 0x1F600])
        spellings = [list(map(int, ids)) for ids in base.encode(list(characters))]
        return _digest(json.dumps([texts, spellings]).encode())


def without_ending(text: str, ending: str) -> str:
    """Returns the text without the copies of `ending` at its end, or white space after them."""
    end = len(text)
    while ending and (found := text.rfind(ending, max(0, end - len(ending) - 8), end)) >= 0:
        if text[found + len(ending) : end].strip():
            break
        end = found
    return text[:end]


def load_tokenizer(config: TokenizerConfig, vocab_size: int) -> Tokenizer | None:
    """Returns the config's tokenizer, or None if it names none, as for data of token ids.

    Raises UserError if the tokenizer's model has more than `vocab_size` tokens.
    """
    if config.kind != "bytes" and not config.path:
        return None
    tokenizer = Tokenizer(config, vocab_size)
    if (size := tokenizer.vocabulary.size) > vocab_size:
        raise UserError(
            f"vocab_size={vocab_size} is smaller than the tokenizer's {size} tokens; "
            f"set vocab_size={size} or more"
        )
    return tokenizer


def _load(config: TokenizerConfig, model: bytes) -> Vocabulary:
    try:
        return vocabularies.LOADERS[config.kind](model)
    except Exception as error:  # Each library has errors of its own, some of them bare.
        raise UserError(
            f"tokenizer_path={config.path} is not a {config.kind} tokenizer "
            f"({str(error)[:100]}); tokenizer_type may be {', '.join(vocabularies.LOADERS)}"
        ) from None


def _arrays(encoded: Sequence[Sequence[int]]) -> list[np.ndarray]:
    return [ids if isinstance(ids, np.ndarray) else np.array(ids, np.int32) for ids in encoded]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
