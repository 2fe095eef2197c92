"""Reads keys from a run's own checkpoint, so it can resume without the files it started from."""

import contextlib

from maxtext.checkpoints.directory import CHECKPOINTS, CheckpointDirectory, Saved
from maxtext.checkpoints.naming import find_items
from maxtext.checkpoints.record import Record
from maxtext.configs import schema
from maxtext.configs.model_keys import as_settings, model_keys
from maxtext.configs.model_names import model_file
from maxtext.configs.run_folder import run_folder
from maxtext.configs.schema import Config
from maxtext.configs.values import Settings
from maxtext.errors import UserError
from maxtext.io import storage

_ADAPTER = "lora.lora_restore_path"
_TOKENIZER_KEYS = (
    "tokenizer_type",
    "tokenizer_path",
    "add_bos",
    "chat_template",
    "chat_template_path",
)


def newest_checkpoint(c: Config) -> Saved | None:
    """Returns the checkpoint of ours that the run would resume from, without reading its arrays."""
    if not (c.run_name and c.enable_checkpointing):
        return None
    return CheckpointDirectory(f"{run_folder(c)}/{CHECKPOINTS}").newest()


def resumed_keys(c: Config, given: Settings) -> Settings:
    """Returns what `model_keys` does, for a run that may have a checkpoint already.

    The checkpoint then names the tokenizer, unless the user does. It also stands in for the weights
    that the run started from, if they can no longer be read. `c` holds only the given keys.
    """
    if not (saved := newest_checkpoint(c)):
        return model_keys(given)
    recorded = saved.record.config
    keys = _model_keys(c, given, saved)
    if saved.record.tokenizer_files and not c.restart_data:
        keys = keys | as_settings(
            {key: recorded[key] for key in _TOKENIZER_KEYS}, given, saved.folder
        )
    return keys


def _model_keys(c: Config, given: Settings, saved: Saved) -> Settings:
    key = "load_parameters_path" if c.load_parameters_path else "load_full_state_path"
    recorded = saved.record.config
    if (adapter := getattr(c, _ADAPTER)) and adapter == recorded.get(_ADAPTER):
        names = [*schema.RECORDED_KEYS, "load_parameters_path"]
        stored = {name: recorded[name] for name in names if name in recorded}
        return model_file(given) | as_settings(stored, given, saved.folder)
    if not getattr(c, key) or getattr(c, key) != recorded.get(key):
        return model_keys(given)
    if not _is_gone(key, saved.record):
        with contextlib.suppress(UserError):  # A resumed run does not need them.
            return model_keys(given)
    stored = {name: value for name, value in recorded.items() if name in schema.RECORDED_KEYS}
    return model_file(given) | as_settings(stored, given, saved.folder)


def _is_gone(key: str, record: Record) -> bool:
    """Returns whether the run started from a folder that no longer holds weights.

    A relative path that now leads nowhere must not be taken for a name on the hub.
    """
    path = record.config[key]
    if key == "load_parameters_path":
        path = record.origin.get("start", {}).get("path", path)  # Made absolute, if it was local.
        if not (path.startswith("/") or storage.is_remote(path)):
            return False
    try:
        marks = f"{storage.absolute(path)}/config.json", f"{find_items(path)}/_METADATA"
    except UserError:
        return True
    return not any(map(storage.exists, marks))
