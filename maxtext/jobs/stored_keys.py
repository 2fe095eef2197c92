"""Corrects the keys that must match the stored weights, such as an adapter's alpha."""

import logging
from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints.adapters.formats import open_adapter
from maxtext.checkpoints.adapters.stored import KEY as RESTORE_KEY
from maxtext.checkpoints.adapters.stored import StoredAdapter
from maxtext.checkpoints.huggingface import folder, head, settings
from maxtext.checkpoints.source import OrbaxSource
from maxtext.configs.schema import Config
from maxtext.configs.teacher import change_student_alone
from maxtext.errors import UserError
from maxtext.jobs import adapter_keys
from maxtext.jobs.adapter_keys import ALPHA, ENABLED

_TIED = "logits_via_embedding"
log = logging.getLogger(__name__)


def follow_weights(c: Config, may_download: bool, resumed: Mapping[str, Any]) -> Config:
    """Returns the config with a loaded adapter's own alpha, and a stored head untied.

    Args:
      c: the config.
      may_download: whether to look into weights that are on the hub.
      resumed: the keys of the run that is being resumed, if any. Where it was trained with the
        config's value, that value stays.
    """
    if not (path := c.load_parameters_path or c.load_full_state_path):
        return c
    unsettled = {key for key in (_TIED, ALPHA) if resumed.get(key) != getattr(c, key)}
    changes: dict[str, Any] = {}
    if found := folder.locate(path, c.hf_access_token) if c.load_parameters_path else None:
        if _TIED in unsettled and (may_download or not found.on_hub):
            changes = _own_head(c, found)
    elif ALPHA in unsettled:
        changes = _own_adapter(c, OrbaxSource(path))
    return _changed(c, changes)


def separate_adapter(c: Config) -> StoredAdapter | None:
    """Returns what lora.lora_restore_path names, unless load_parameters_path holds it too."""
    if not (path := getattr(c, RESTORE_KEY)):
        return None
    adapter = open_adapter(path, c.hf_access_token)
    return None if adapter.is_part_of(c.load_parameters_path) else adapter


def follow_adapter(c: Config, resumed: Mapping[str, Any]) -> Config:
    """Returns the config with the keys that lora.lora_restore_path decides.

    A resumed run has them in its checkpoint, so that it does not need the adapter any more.
    """
    if resumed.get(RESTORE_KEY) == getattr(c, RESTORE_KEY):
        return c
    adapter = separate_adapter(c)
    return _changed(c, adapter_keys.of_adapter(c, adapter)) if adapter else c


def _own_head(c: Config, found: folder.Folder) -> dict[str, Any]:
    if not (c.logits_via_embedding and head.has_own_head(found, settings.describe(found).layout)):
        return {}
    log.warning(
        f"{found.name} stores a head that differs from its embedding, so both are kept: "
        f"{_TIED}=False, whatever tie_word_embeddings says"
    )
    return {_TIED: False}


def _own_adapter(c: Config, source: OrbaxSource) -> dict[str, Any]:
    """Returns the keys of the checkpoint's adapter, or raises UserError if they cannot be had."""
    changes = adapter_keys.own_alpha(c, source.keys, source.name)
    if source.keys.get(ENABLED):
        own = source.keys.get("lora.lora_module_path", "")
        adapter_keys.require_same_targets(c, own, source.name)
    for key in ("lora.lora_weight_qtype", "lora.lora_tile_size") * source.is_quantized:
        if getattr(c, key) != source.keys[key]:
            raise UserError(
                f"{key}={getattr(c, key)} does not fit {source.name}, whose matrices are stored "
                f"with {key}={source.keys[key]}. Remove the key; or name that run with "
                f"{RESTORE_KEY}, and its base with load_parameters_path"
            )
    return changes


def _changed(c: Config, changes: Mapping[str, Any]) -> Config:
    if changes and c.teacher_overrides:
        return change_student_alone(c, changes)
    return c.model_copy(update=changes) if changes else c
