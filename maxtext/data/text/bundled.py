"""The tokenizers and chat templates that MaxText bundles, and that its commands name by path.

We ship none of them. The hub has the same tokenizer files, so a path of MaxText's that leads
nowhere is read from there.
"""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Mapping

from maxtext.io import hub, storage

LLAMA2_PATH = "src/maxtext/assets/tokenizers/tokenizer.llama2"
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Bundled:
    """One of MaxText's tokenizers, and where the hub has it."""

    kind: str
    repository: str
    files: tuple[str, ...]  # In that repository, with the vocabulary first.
    sha256: str  # Of MaxText's file of the vocabulary.


_TOKENIZERS = {
    "tokenizer.llama2": Bundled(
        "sentencepiece",
        "meta-llama/Llama-2-7b-hf",
        ("tokenizer.model",),
        "9e556afd44213b6bd1be2b850ebbbd98f5481437a8021afaf58ee7fb1818d347",
    ),
    "tokenizer_llama3.tiktoken": Bundled(
        "tiktoken",
        "meta-llama/Llama-3.1-8B",
        ("original/tokenizer.model",),
        "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55",
    ),
    "tokenizer.mistral-v1": Bundled(
        "sentencepiece",
        "mistralai/Mistral-7B-v0.1",
        ("tokenizer.model",),
        "dadfd56d766715c61d2ef780a525ab43b8e6da4de6865bda3d95fdef5e134055",
    ),
    "tokenizer.mistral-v3": Bundled(
        "sentencepiece",
        "mistralai/Mistral-7B-Instruct-v0.3",
        ("tokenizer.model",),
        "37f00374dea48658ee8f5d0f21895b9bc55cb0103939607c8185bfd1c6ca1f89",
    ),
    "tokenizer.gemma": Bundled(
        "sentencepiece",
        "google/gemma-2b",
        ("tokenizer.model",),
        "61a7b147390c64585d6c3543dd6fc636906c9af3865a5548f27f31aee1d4c8e2",
    ),
    "tokenizer.gemma3": Bundled(
        "sentencepiece",
        "google/gemma-3-4b-it",
        ("tokenizer.model",),
        "a96dfa1c296977bd225176202b305aeb29f3f49cc7d54b15bd31e998f91b9736",
    ),
    "qwen3-tokenizer": Bundled(
        "huggingface",
        "Qwen/Qwen3-0.6B",
        ("tokenizer.json", "tokenizer_config.json"),
        "aeb13307a71acd8fe81861d94ad54ab689df773318809eed3cbe794b4492dae4",
    ),
}


def absent_tokenizer(path: str) -> Bundled | None:
    """Returns the tokenizer of MaxText's that a path names, if there is no such file."""
    match = re.search(r"(?:^|/)assets/+(?:tokenizers/)?([^/]+)/?$", path)
    if not match or storage.is_remote(path) or storage.exists(storage.absolute(path)):
        return None
    return _TOKENIZERS.get(match[1])


def download(tokenizer: Bundled, path: str, hub_token: str) -> Mapping[str, str]:
    """Returns the local paths of the hub's files, by their names in a tokenizer's folder."""
    try:
        found = hub.download(tokenizer.repository, tokenizer.files, hub_token)
    except hub.Unavailable as error:
        raise hub.Unavailable(
            f"MaxText's {path} is not here, so it is taken from the Hugging Face hub, but "
            f"{error.cause}. Or set tokenizer_path to your copy of it, or to another tokenizer",
            error.cause,
        ) from None
    log.info(f"MaxText's {path} is not here. Using the same tokenizer from {tokenizer.repository}")
    if hashlib.sha256(storage.read(found[tokenizer.files[0]])).hexdigest() != tokenizer.sha256:
        log.warning(
            f"{tokenizer.files[0]} of {tokenizer.repository} differs from MaxText's file, so it "
            "may make other ids. To be sure, set tokenizer_path to a copy of MaxText's"
        )
    return {name.rpartition("/")[2]: local for name, local in found.items()}


def template_advice(path: str) -> str:
    """Returns how to end the message for a missing chat template; "" unless it is MaxText's."""
    if not re.search(r"(^|/)examples/chat_templates/", path):
        return ""
    return (
        ". MaxText's chat templates are not bundled: copy that file from its repository, or "
        "remove the key to use the tokenizer's own template"
    )
