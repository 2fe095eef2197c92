"""The keys that stored weights decide, whatever the config says, as they would else be misread."""

import logging
from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints.huggingface import folder, head, settings
from maxtext.checkpoints.source import OrbaxSource
from maxtext.configs.schema import Config
from maxtext.configs.teacher import change_student_alone
from maxtext.errors import UserError

_ENABLED, _RANK, _ALPHA = "lora.enable_lora", "lora.lora_rank", "lora.lora_alpha"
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
    unsettled = {key for key in (_TIED, _ALPHA) if resumed.get(key) != getattr(c, key)}
    changes: dict[str, Any] = {}
    if found := folder.locate(path, c.hf_access_token) if c.load_parameters_path else None:
        if _TIED in unsettled and (may_download or not found.on_hub):
            changes = _own_head(c, found)
    elif _ALPHA in unsettled:
        changes = _own_alpha(c, OrbaxSource(path))
    if changes and c.teacher_overrides:
        return change_student_alone(c, changes)
    return c.model_copy(update=changes) if changes else c


def _own_head(c: Config, found: folder.Folder) -> dict[str, Any]:
    if not (c.logits_via_embedding and head.has_own_head(found, settings.describe(found).layout)):
        return {}
    log.warning(
        f"{found.name} stores a head that differs from its embedding, so both are kept: "
        f"{_TIED}=False, whatever tie_word_embeddings says"
    )
    return {_TIED: False}


def _own_alpha(c: Config, source: OrbaxSource) -> dict[str, Any]:
    """Returns the adapter's alpha if the config has another. Raises UserError for another rank."""
    stored = source.keys
    if not stored.get(_ENABLED):
        return {}
    for key in _ENABLED, _RANK:
        if getattr(c, key) != stored[key]:
            raise UserError(
                f"{key}={getattr(c, key)} does not fit the adapter in {source.name}, which has "
                f"{key}={stored[key]}. Remove the key; or merge that adapter with "
                "`maxtext export`, and start from the result"
            )
    given, own = getattr(c, _ALPHA) or stored[_RANK], stored[_ALPHA] or stored[_RANK]
    if given == own:
        return {}
    log.warning(
        f"{_ALPHA}={getattr(c, _ALPHA):g} is not used, as it would rescale the adapter in "
        f"{source.name}. That keeps the alpha that it was trained with, {own:g}"
    )
    return {_ALPHA: stored[_ALPHA]}
