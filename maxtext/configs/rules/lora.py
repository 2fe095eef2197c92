"""Rules for LoRA's keys."""

import re
from collections.abc import Iterator

from maxtext.configs.schema import Config
from maxtext.errors import shorten

_NEED_LORA = "lora.train_embeddings", "lora.lora_module_path", "lora.lora_weight_qtype"


def obstacles_to_a_model(c: Config) -> Iterator[str]:
    """Refuses LoRA's keys without LoRA. An adapter that is loaded brings those that are missing."""
    enabled, is_loaded = getattr(c, "lora.enable_lora"), getattr(c, "lora.lora_restore_path")
    for key in _NEED_LORA:
        if getattr(c, key) and not (enabled or is_loaded):
            yield (
                f"{key} needs lora.enable_lora=True; without LoRA all weights are trained, so "
                "remove the key"
            )
    if enabled and not (getattr(c, "lora.lora_rank") or is_loaded):
        yield "lora.enable_lora=True needs a lora.lora_rank, such as 16"
    if is_loaded and c.load_full_state_path:
        yield (
            "lora.lora_restore_path would not act, as load_full_state_path brings all weights; "
            "remove one"
        )
    if getattr(c, "lora.lora_weight_qtype") and c.quantization:
        yield (
            f"quantization={c.quantization} would round the matrices of lora.lora_weight_qtype a "
            "second time; remove one"
        )
    try:
        re.compile(pattern := getattr(c, "lora.lora_module_path"))
    except (re.error, RecursionError, OverflowError) as error:
        yield f"lora.lora_module_path={shorten(pattern)} is not a regular expression: {error}"


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the size of a tile, where nothing is quantised."""
    if getattr(c, "lora.lora_weight_qtype"):
        return {}
    return {"lora.lora_tile_size": "lora.lora_weight_qtype is not set"}
