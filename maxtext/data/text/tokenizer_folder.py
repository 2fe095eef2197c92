"""Reads a tokenizer's files, and what those beside its model say: tokens and chat templates."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maxtext.data.readers.documents import LFS_POINTER
from maxtext.data.text import bundled
from maxtext.data.text.added_tokens import AddedToken
from maxtext.errors import UserError, shorten
from maxtext.io import hub, storage

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_USUAL_FILES = "tokenizer_config.json", "config.json", "chat_template.jinja"
_RARE_FILES = (
    *("special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", TOOL_TEMPLATE_FILE),
)
SIDE_FILES = (*_USUAL_FILES, *_RARE_FILES)
_TOKEN_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = "special", "lstrip", "rstrip", "single_word", "normalized"
# How each kind of model file starts.
_STARTS = {
    "huggingface": rb'(\xef\xbb\xbf)?\s*\{\s*"',
    "tiktoken": rb"[A-Za-z0-9+/]+=* \d+\r?\n",  # A token in base64, and its rank.
    "sentencepiece": rb"\n.\n",  # A protocol buffer: the first piece, and in it the piece's text.
}


def model_file(kind: str) -> str:
    """Returns the name that a Hugging Face folder has for the model of this kind of tokenizer."""
    return "tokenizer.json" if kind == "huggingface" else "tokenizer.model"


def kinds_at(given_path: str) -> list[str]:
    """Returns the kinds of tokenizer that a path seems to hold, the likeliest first; maybe none."""
    path = storage.absolute(given_path)
    if storage.is_folder(path):
        models = (f"{path}/{model_file(kind)}" for kind in ("huggingface", "sentencepiece"))
        return [kind for model in models if storage.exists(model) for kind in _kinds_of_file(model)]
    if storage.exists(path):
        return _kinds_of_file(path)
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", given_path)
    is_lost_file = re.search(r"/tokenizer[^/]*$|\.(model|tiktoken|json|spm)$", given_path)
    is_on_hub = is_name and not is_lost_file and not os.path.exists(given_path.partition("/")[0])
    return ["huggingface"] if is_on_hub else []


def _kinds_of_file(path: str) -> list[str]:
    head = storage.read(path, 0, 256)
    return [kind for kind, start in _STARTS.items() if re.match(start, head, re.DOTALL)]


def read_files(kind: str, given_path: str, hub_token: str) -> dict[str, bytes]:
    """Returns the contents of a tokenizer's files, by their names in a Hugging Face folder."""
    if kind == "bytes":
        return {}
    path, model = storage.absolute(given_path), model_file(kind)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given_path)
    if storage.is_folder(path):
        paths = {name: f"{path}/{name}" for name in (model, *SIDE_FILES)}
    elif (theirs := bundled.absent_tokenizer(given_path)) and theirs.kind == kind:
        paths = dict(bundled.download(theirs, given_path, hub_token))
    elif kind == "huggingface" and is_name and not storage.exists(path):
        paths = hub.download(given_path, [model, *SIDE_FILES], hub_token, rare=_RARE_FILES)
    else:
        # A model file under another name, such as tokenizer.llama2, lies among other models' files.
        in_own_folder = kind == "huggingface" or os.path.basename(path) == model
        beside = SIDE_FILES if in_own_folder else ()
        paths = {model: path} | {name: f"{os.path.dirname(path)}/{name}" for name in beside}
    if not storage.exists(paths[model]):
        raise UserError(
            f"tokenizer_path: there is no file {paths[model]}. No tokenizer is bundled: "
            "give the path of yours, or set tokenizer_type=bytes"
        )
    if kind != "huggingface":
        paths.pop("config.json", None)  # Those models name their own BOS and EOS.
    files = {name: storage.read(found) for name, found in paths.items() if storage.exists(found)}
    for name, content in files.items():
        if content.startswith(LFS_POINTER):
            raise UserError(
                f"tokenizer_path: {paths[name]} is a Git LFS pointer; run `git lfs pull`"
            )
    return files


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the files beside a tokenizer's model say, as transformers reads them.

    Attributes:
      config: tokenizer_config.json.
      named: the text of "bos_token", "pad_token" and the like. None where a file has null.
      named_ids: the ids of "bos_token" and "eos_token" in config.json.
      listed: every added token, in the order in which they get ids.
      templates: the chat templates' Jinja sources, by name.
    """

    config: dict[str, Any]
    named: dict[str, str | None]
    named_ids: dict[str, int]
    listed: list[AddedToken]
    templates: dict[str, str]


def read_settings(files: Mapping[str, bytes], path: str) -> Settings:
    """Returns the settings in a tokenizer's files. `path` is for messages."""
    objects = {name: _json_object(files, name, path) for name in SIDE_FILES if ".json" in name}
    config, by_name = objects["tokenizer_config.json"], objects["special_tokens_map.json"]
    # Older folders have no added_tokens_decoder, and there special_tokens_map.json decides.
    names = by_name | config if "added_tokens_decoder" in config else config | by_name
    try:
        named = {key: names[key] and _token(names[key]) for key in _TOKEN_NAMES if key in names}
        numbered = [
            *(_token(entry, int(i)) for i, entry in config.get("added_tokens_decoder", {}).items()),
            *(AddedToken(text, int(i)) for text, i in objects["added_tokens.json"].items()),
        ]
        listed = [*sorted(numbered, key=lambda token: token.id or 0), *filter(None, named.values())]
        listed += _extra_tokens(names)
        if isinstance(own_names := names.get("extra_special_tokens"), dict):
            named |= {key: _token(entry) for key, entry in own_names.items()}
        ids = {key: objects["config.json"].get(f"{key}_id") for key in ("bos_token", "eos_token")}
        named_ids = {key: int(np.ravel(i)[0]) for key, i in ids.items() if i not in (None, [])}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"tokenizer_path={path}: its JSON files list a token wrongly ({error}); mend them"
        ) from None
    texts = {key: token.content if token else None for key, token in named.items()}
    return Settings(config, texts, named_ids, listed, _templates(files))


def _json_object(files: Mapping[str, bytes], name: str, path: str) -> dict[str, Any]:
    try:
        value = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"tokenizer_path={path}: {name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"tokenizer_path={path}: {name} must hold a JSON object")
    return value


def _token(entry: Any, number: int | None = None) -> AddedToken:
    """Returns a token that a file gives as its text, or as an object with a "content"."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    if not isinstance(fields.get("content"), str):
        raise ValueError(f"{shorten(entry)} has no text")
    flags = {name: bool(fields[name]) for name in _TOKEN_FLAGS if name in fields}
    return AddedToken(fields["content"], number, **flags)


def _extra_tokens(names: Mapping[str, Any]) -> Iterator[AddedToken]:
    for key in ("additional_special_tokens", "extra_special_tokens"):
        entries = names.get(key) or []
        yield from map(_token, entries.values() if isinstance(entries, dict) else entries)


def _templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns a folder's chat templates. Files of their own come before tokenizer_config.json."""

    def text(name: str) -> str:
        return files.get(name, b"").decode("utf-8-sig", "replace")

    names = "chat_template.jinja", "tokenizer_config.json", "chat_template.json"
    found = next(filter(None, (find_templates(text(name)) for name in names)), {})
    return found | ({"tool_use": text(TOOL_TEMPLATE_FILE)} if TOOL_TEMPLATE_FILE in files else {})


def find_templates(content: str) -> dict[str, str]:
    """Returns the chat templates in a file's content by name, with "default" for a single one.

    The file is either Jinja, or JSON whose "chat_template" is one template or several named ones.
    """
    try:
        found = json.loads(content).get("chat_template") or {}
    except (ValueError, AttributeError, RecursionError):
        found = content
    if isinstance(found, list):
        entries = [entry for entry in found if isinstance(entry, dict)]
        found = {str(entry.get("name")): entry.get("template") for entry in entries}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}
