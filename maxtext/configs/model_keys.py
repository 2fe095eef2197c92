"""Reads the keys that come with a model: from the file of model_name, and from stored weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxtext.checkpoints.adapters import stored as adapters
from maxtext.checkpoints.adapters.formats import is_peft_folder, open_adapter
from maxtext.checkpoints.source import OrbaxSource, open_weights
from maxtext.configs import schema, values
from maxtext.configs.model_names import model_file
from maxtext.configs.validation import coerce
from maxtext.configs.values import Setting, Settings
from maxtext.errors import UserError, shorten


def model_keys(given: Settings) -> Settings:
    """Returns the keys of the weights that are named, and of the model file."""
    from_file = model_file(given)
    return weights_keys(given, from_file) or from_file


def weights_keys(given: Settings, from_file: Settings) -> Settings:
    """Returns the keys that the weights record, with the model file's. Empty if they have none.

    An adapter's keys lie over its base's, and name that base if the user does not.
    """
    if not (path := _text(given, adapters.KEY)) or _text(given, "load_full_state_path"):
        return _keys_of_a_whole_model(given, from_file)
    token = _text(given, "hf_access_token")
    adapter = open_adapter(path, token)
    base = _text(given, "load_parameters_path") or adapter.default_weights()
    named = {"load_parameters_path": Setting(base, adapter.name)}
    try:
        weights = open_weights(base, token)
    except UserError as error:
        if _text(given, "load_parameters_path"):
            raise
        raise UserError(
            f"{adapters.KEY}: the base that {adapter.name} records cannot be read, so name it "
            f"with load_parameters_path: {error}"
        ) from None
    keys = _keys_of_a_whole_model(given | named, from_file) or from_file
    if adapter.is_part_of(base):
        return keys | named
    if weights.keys.get("lora.enable_lora"):
        raise UserError(
            f"{weights.name} has an adapter of its own, and {adapters.KEY} names another. Name "
            "that one's base with load_parameters_path; or merge the first with `maxtext export`"
        )
    adapter.require_fit(weights)
    own = {name: x for name, x in adapter.keys.items() if name in schema.RECORDED_KEYS}
    return keys | as_settings(own, given, adapter.name) | named


def overlaid(brought: Settings, given: Settings) -> Settings:
    """Merges the user's keys over a model's. An empty load_parameters_path does not override."""
    key = "load_parameters_path"
    is_left_empty = key in brought and not _text(given, key)
    return brought | given | ({key: brought[key]} if is_left_empty else {})


def _text(given: Settings, key: str) -> str:
    """Returns the value of a key that holds text; empty if it is not given, or is null."""
    text = str(given.get(key, Setting("")).value)
    return "" if values.is_null(text) else text


def _keys_of_a_whole_model(given: Settings, from_file: Settings) -> Settings:
    for key in "load_parameters_path", "load_full_state_path":
        if not (path := _text(given, key)):
            continue
        token = _text(given, "hf_access_token")
        source = open_weights(path, token) if key == "load_parameters_path" else OrbaxSource(path)
        if not source.keys:
            if is_peft_folder(path):
                raise UserError(f"{key}: {path} is an adapter; name it with {adapters.KEY}")
            continue
        stored = {name: x for name, x in source.keys.items() if name in schema.RECORDED_KEYS}
        if source.fixed_keys:
            stored |= _added_yarn(stored, given)
            _require_agreement(source.fixed_keys, stored, from_file, given, path)
        recorded = as_settings(stored, given, path)
        if (copy := source.tokenizer_copy) and any(
            key in recorded and key not in given for key in copy.paths
        ):
            copy.check()
        # A model file has MaxText's conventions, which Hugging Face's weights do not follow.
        is_theirs = "generation_config" in source.origin
        return from_file | recorded if is_theirs else recorded | from_file
    return {}


def as_settings(keys: Mapping[str, Any], given: Settings, origin: str) -> Settings:
    """Returns stored keys as settings, without those that the user's own choice replaces.

    A tokenizer's path and type go together, as do the template's two keys: giving one drops both.
    """
    chosen = tuple(
        prefix
        for prefix in ("tokenizer_", "chat_template")
        if any(key.startswith(prefix) for key in given)
    )
    kept = {key: value for key, value in keys.items() if not key.startswith(chosen)}
    if "tokenizer_type" in given and given["tokenizer_type"].value == keys.get("tokenizer_type"):
        kept["tokenizer_path"] = keys["tokenizer_path"]
    return {key: Setting(value, origin) for key, value in kept.items()}


def _added_yarn(stored: Mapping[str, Any], given: Settings) -> dict[str, Any]:
    """Returns the keys with which YaRN, if asked for, rotates the pairs that plain RoPE does."""
    is_asked_for = given.get("rope_type", Setting("")).value == "yarn"
    if not is_asked_for or stored.get("rope_type") != "default":
        return {}
    return {"rope_type": "yarn", "rope_interleave": False}


def _require_agreement(
    fixed_keys: Sequence[str],
    theirs: Mapping[str, Any],
    from_file: Settings,
    given: Settings,
    path: str,
) -> None:
    """Raises UserError if the model file's sizes, or a fixed key, contradict the weights."""
    fixed = {key: given[key] for key in fixed_keys if key in given}
    sizes = {key: x for key, x in from_file.items() if key.startswith("base_") and key in theirs}
    for key, setting in (sizes | fixed).items():
        value = coerce(key, setting.value)
        if values.typed(value or "") != values.typed(
            theirs[key] if isinstance(value, list) else str(theirs[key])
        ):
            raise setting.error(
                f"{key}={shorten(setting.value)} would misread {path}, which has {theirs[key]}; "
                "remove that key or model_name, as the weights bring their own architecture"
            )
