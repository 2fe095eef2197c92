"""The keys that a model file, and the weights that are named, bring with them."""

from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints import record
from maxtext.checkpoints.huggingface import folder as huggingface
from maxtext.checkpoints.huggingface import settings as huggingface_settings
from maxtext.configs import schema, values
from maxtext.configs.overrides import PACKAGED, packaged
from maxtext.configs.validation import coerce
from maxtext.configs.values import Setting, Settings
from maxtext.errors import shorten


def model_keys(given: Settings) -> Settings:
    """From the weights that are named, and from the model file."""
    from_file = _model_file(given)
    return weights_keys(given, from_file) or from_file


def weights_keys(given: Settings, from_file: Settings) -> Settings:
    """Empty unless the weights record their architecture."""
    for key in "load_parameters_path", "load_full_state_path":
        if key not in given or values.is_null(path := str(given[key].value)):
            continue
        token = str(given.get("hf_access_token", Setting("")).value)
        token = "" if values.is_null(token) else token
        if key == "load_parameters_path" and (model := huggingface.locate(path, token)):
            theirs = huggingface_settings.architecture(model)
            _require_agreement(theirs, from_file, given, path)
            return from_file | as_settings(
                theirs | huggingface_settings.tokenizer(model), given, path
            )
        if found := record.read_record(record.items_folder(path)):
            stored = {k: v for k, v in found.config.items() if k in schema.RECORDED_KEYS}
            recorded = as_settings(stored, given, path)
            # A model file has MaxText's conventions, which Hugging Face's weights do not follow.
            return from_file | recorded if found.origin else recorded | from_file
    return {}


def as_settings(keys: Mapping[str, Any], given: Settings, origin: str) -> Settings:
    """A path and its type go together, so a user's choice of one drops both."""
    chosen = tuple(
        prefix
        for prefix in ("tokenizer_", "chat_template")
        if any(key.startswith(prefix) for key in given)
    )
    kept = {key: value for key, value in keys.items() if not key.startswith(chosen)}
    if "tokenizer_type" in given and given["tokenizer_type"].value == keys.get("tokenizer_type"):
        kept["tokenizer_path"] = keys["tokenizer_path"]
    return {key: Setting(value, origin) for key, value in kept.items()}


def _model_file(given: Settings) -> Settings:
    setting = given.get("model_name", Setting("default"))
    if setting.value == "default" or values.is_null(setting.value):
        return {}
    names = sorted(path.stem for path in PACKAGED.glob("models/*.yml"))
    if setting.value not in names:
        raise setting.error(
            f"model_name={shorten(setting.value)} is not packaged; choose from "
            f"{', '.join(names)}, or give the architecture's keys yourself"
        )
    return packaged(f"models/{setting.value}.yml")


def _require_agreement(
    theirs: Mapping[str, Any], from_file: Settings, given: Settings, path: str
) -> None:
    sizes = {key: setting for key, setting in from_file.items() if key.startswith("base_")}
    fixed = [*huggingface_settings.CONVENTIONS, "decoder_block", "mlp_activations"]
    for key, setting in (sizes | {key: given[key] for key in fixed if key in given}).items():
        value = coerce(key, setting.value)
        if values.typed(value or "") != values.typed(
            theirs[key] if isinstance(value, list) else str(theirs[key])
        ):
            raise setting.error(
                f"{key}={shorten(setting.value)} would misread {path}, which has {theirs[key]}; "
                "remove that key or model_name, as the weights bring their own architecture"
            )
