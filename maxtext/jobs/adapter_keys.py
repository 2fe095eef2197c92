"""Makes the LoRA keys match an adapter that is loaded, which would otherwise be misread."""

import logging
from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints.adapters.stored import StoredAdapter
from maxtext.configs.schema import Config
from maxtext.errors import UserError, shorten
from maxtext.models import families, targets
from maxtext.models.config import HeadConfig, ModelConfig
from maxtext.models.layers.base import LayerOptions
from maxtext.models.model import Model

ENABLED, RANK, ALPHA = "lora.enable_lora", "lora.lora_rank", "lora.lora_alpha"
_MODULES, _TABLES = "lora.lora_module_path", "lora.train_embeddings"
log = logging.getLogger(__name__)


def own_alpha(c: Config, stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the adapter's alpha if the config has another. Raises UserError for another rank."""
    if not stored.get(ENABLED):
        return {}
    for key in ENABLED, RANK:
        if getattr(c, key) != stored[key]:
            raise _misfit(key, getattr(c, key), stored[key], name)
    given, own = getattr(c, ALPHA) or stored[RANK], stored[ALPHA] or stored[RANK]
    if given == own:
        return {}
    log.warning(
        f"{ALPHA}={getattr(c, ALPHA):g} is not used, as it would rescale the adapter in "
        f"{name}. That keeps the alpha that it was trained with, {own:g}"
    )
    return {ALPHA: stored[ALPHA]}


def require_same_targets(c: Config, own: str, name: str) -> None:
    """Raises UserError if lora.lora_module_path chooses other matrices than an adapter has."""
    if (given := getattr(c, _MODULES)) == own:
        return
    model = _outline(c)
    if targets.matching(model, given) != targets.matching(model, own):
        raise _misfit(_MODULES, shorten(given), shorten(own, 400), name)


def of_adapter(c: Config, adapter: StoredAdapter) -> dict[str, Any]:
    """Returns the keys with which the model has just the weights that the adapter has."""
    changes = own_alpha(c, adapter.keys, adapter.name) | adapter.keys_for(_outline(c), c)
    if getattr(c, _MODULES):
        require_same_targets(c, changes[_MODULES], adapter.name)
    if changes.get(_TABLES):
        log.info(f"{adapter.name} has an embedding and a head of its own, so {_TABLES}=True")
    return changes


def _outline(c: Config) -> Model:
    """Returns a model with the config's matrices. It is never run, and so needs no mesh."""
    tied = c.logits_via_embedding
    config = ModelConfig(
        width=c.width,
        vocab_size=c.vocab_size,
        learned_positions=max(0, c.trainable_position_size),
        decoder=families.get(c.decoder_block).decoder(c),
        head=HeadConfig(tied, tied and c.normalize_embedding_logits, "float32", "float32"),
        options=LayerOptions(),
        one_hot_lookup=False,
        dropout_rate=0.0,
        dtype="float32",
        weight_dtype="float32",
        scan_layers=True,
        unroll=False,
        remat=None,
        linen=False,
    )
    return Model(config)


def _misfit(key: str, given: Any, own: Any, name: str) -> UserError:
    return UserError(
        f"{key}={given} does not fit the adapter in {name}, which has {key}={own}. Remove the "
        "key; or merge that adapter with `maxtext export`, and start from the result"
    )
