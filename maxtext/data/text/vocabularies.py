"""The tokenizer libraries behind one interface: bytes, SentencePiece, tiktoken and Hugging Face."""

import base64
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from maxtext.data.text.added_tokens import AddedToken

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

Encode = Callable[[list[str]], Sequence[Any]]  # From texts to the ids of each, on all cores.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's model file, loaded by its library.

    Attributes:
      encode: adds no BOS or EOS. Some models put a space before each text.
      encode_rest: the same without that space, for text that continues another.
      find: returns the id of the token with exactly this text, or None.
      special: the special tokens that the file names.
      control: further tokens that the file reserves, and that `encode` never makes.
      reserved: ids that have no text until a list of added tokens gives them one.
      add: registers more added tokens, if `encode` itself finds added tokens. Otherwise it is None.
    """

    size: int
    bos: int | None
    eos: int | None
    encode: Encode
    encode_rest: Encode
    decode: Callable[[list[int]], str]
    find: Callable[[str], int | None]
    special: Sequence[AddedToken]
    control: Sequence[AddedToken] = ()
    reserved: range = range(0)
    add: Callable[[Sequence[AddedToken]], None] | None = None


def _bytes(model: bytes) -> Vocabulary:
    def encode(texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    # UTF-8 never uses its last two values, so they can mark the ends of a document.
    special = {"<bos>": 254, "<eos>": 255}
    return Vocabulary(
        size=256,
        bos=254,
        eos=255,
        encode=encode,
        encode_rest=encode,
        decode=lambda ids: bytes(i for i in ids if i < 254).decode(errors="replace"),
        find=special.get,
        special=[AddedToken(*token) for token in special.items()],
    )


def _sentencepiece(model: bytes) -> Vocabulary:
    import sentencepiece

    def load(serialised: bytes) -> Any:
        loaded = sentencepiece.SentencePieceProcessor()
        loaded.LoadFromSerializedProto(serialised)
        return loaded

    @functools.cache
    def without_space() -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        changed = ModelProto.FromString(model)
        changed.normalizer_spec.add_dummy_prefix = False
        return load(changed.SerializeToString())

    def encode(loaded: Any, texts: list[str]) -> Sequence[np.ndarray]:
        return loaded.encode(texts, num_threads=CORES, return_type="numpy") if texts else []

    def find(text: str) -> int | None:
        found = processor.piece_to_id(text)
        return found if processor.id_to_piece(found) == text else None

    def named(ids: Sequence[int | None]) -> list[AddedToken]:
        return [AddedToken(processor.id_to_piece(i), i) for i in ids if i is not None]

    processor = load(model)
    size = processor.vocab_size()
    bos, eos = (i if i >= 0 else None for i in (processor.bos_id(), processor.eos_id()))
    return Vocabulary(
        size,
        bos,
        eos,
        encode=functools.partial(encode, processor),
        encode_rest=lambda texts: encode(without_space(), texts),
        decode=processor.decode,
        find=find,
        special=named([bos, eos]),
        control=named(np.flatnonzero(processor.is_control(list(range(size)))).tolist()),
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

    def encode_in_turn(texts: list[str]) -> list[np.ndarray]:
        return [np.array(encoding.encode_ordinary(text), np.int32) for text in texts]

    def encode(texts: list[str]) -> list[np.ndarray]:
        # Not `encode_ordinary_batch`, whose task for each text holds Python's lock for too long.
        each = max(1, len(texts) // (8 * CORES))
        runs = [texts[first : first + each] for first in range(0, len(texts), each)]
        with ThreadPoolExecutor(CORES) as threads:
            return [ids for run in threads.map(encode_in_turn, runs) for ids in run]

    size = len(ranks) + _TIKTOKEN_SPECIAL_TOKENS
    special = {f"<|{name}|>": len(ranks) + i for name, i in _TIKTOKEN_NAMES.items()}
    return Vocabulary(
        size=size,
        bos=len(ranks),
        eos=len(ranks) + 1,
        encode=encode,
        encode_rest=encode,
        decode=lambda ids: encoding.decode([i for i in ids if i < len(ranks)]),
        find=lambda text: special.get(text, ranks.get(text.encode())),
        special=[AddedToken(*token) for token in special.items()],
        reserved=range(len(ranks), size),
    )


def _huggingface(model: bytes) -> Vocabulary:
    import tokenizers

    def load(description: str) -> Any:
        loaded = tokenizers.Tokenizer.from_str(description)
        # The file may ask for either, and would then cut or pad documents unseen.
        loaded.no_truncation()
        loaded.no_padding()
        return loaded

    @functools.cache
    def without_space() -> Any:
        written = json.loads(tokenizer.to_str())
        steps = {name: written[name] for name in ("normalizer", "pre_tokenizer")}
        changed = json.loads(json.dumps(steps), object_hook=_without_prefix_space)
        return tokenizer if changed == steps else load(json.dumps(written | changed))

    def encode(loaded: Any, texts: list[str]) -> list[list[int]]:
        return [text.ids for text in loaded.encode_batch_fast(texts, add_special_tokens=False)]

    def add(tokens: Sequence[AddedToken]) -> None:
        tokenizer.add_tokens([tokenizers.AddedToken(**token.settings()) for token in tokens])

    tokenizer = load(model.decode("utf-8-sig"))
    return Vocabulary(
        size=max(tokenizer.get_vocab().values()) + 1,
        bos=None,  # Only the files beside it name them.
        eos=None,
        encode=functools.partial(encode, tokenizer),
        encode_rest=lambda texts: encode(without_space(), texts),
        decode=functools.partial(tokenizer.decode, skip_special_tokens=False),
        find=tokenizer.token_to_id,
        special=[
            AddedToken(t.content, i, t.special, t.lstrip, t.rstrip, t.single_word, t.normalized)
            for i, t in tokenizer.get_added_tokens_decoder().items()
        ],
        add=add,
    )


def without_added(model: bytes, tokens: Sequence[AddedToken]) -> bytes:
    """Returns a tokenizer.json without these of its added tokens."""
    written, ids = json.loads(model), {token.id for token in tokens}
    kept = [token for token in written["added_tokens"] if token["id"] not in ids]
    return json.dumps(written | {"added_tokens": kept}).encode()


def _without_prefix_space(step: dict[str, Any]) -> dict[str, Any]:
    """Returns a normalizer or pre-tokenizer of tokenizer.json, changed to put no space first."""
    changes: dict[Any, dict[str, Any]] = {
        "Metaspace": {"prepend_scheme": "never"},
        "ByteLevel": {"add_prefix_space": False},
    }
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    return step | changes.get(step.get("type"), {})


LOADERS: dict[str, Callable[[bytes], Vocabulary]] = {
    "bytes": _bytes,
    "sentencepiece": _sentencepiece,
    "tiktoken": _tiktoken,
    "huggingface": _huggingface,
}
