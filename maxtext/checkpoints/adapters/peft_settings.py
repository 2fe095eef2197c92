"""Reads PEFT's adapter_config.json, and refuses the variants of LoRA that we do not compute."""

import dataclasses
import math
import re
from typing import Any

from maxtext.checkpoints.adapters.stored import KEY, PEFT_SETTINGS
from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.errors import UserError, shorten
from maxtext.models.family import Settings, require_between, require_one_of, require_sizes

MAX_RANK = 2**16
_READ = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    *("base_model_name_or_path", "revision", "modules_to_save", "ensure_weight_tying"),
    "target_parameters",
)
# These need not be read: the tensors show what is adapted, and the model's format gives the layout.
_IMPLIED = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "fan_in_fan_out",
)
# These change no result; or act only through another setting, which is checked.
_IDLE = (
    *("inference_mode", "auto_mapping", "peft_version", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "loftq_config", "corda_config", "lora_ga_config"),
    "astra_config",
)
_CHOICES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    # The others, such as PiSSA, OLoRA and LoftQ, change the base as they start.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}
_VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on the adapters",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeating layers",
    "trainable_token_indices": "training single tokens",
}


@dataclasses.dataclass(frozen=True)
class PeftSettings:
    """What an adapter_config.json says. `written` holds its settings that are not null."""

    written: Settings

    @property
    def largest_rank(self) -> int:
        """The rank of the widest of its adapters."""
        return int(max([self.written["r"], *self.written.get("rank_pattern", {}).values()]))

    def rank(self, module: str = "") -> int:
        """Returns the rank of a module or parameter; or the usual one."""
        return int(self._of(module, "rank_pattern", "r"))

    def scale(self, module: str = "") -> float:
        """Returns what the product of a module's two matrices is multiplied by."""
        rank, alpha = self.rank(module), self._of(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self.written.get("use_rslora") else rank)

    def lists(self, setting: str, name: str) -> bool:
        """Returns whether a setting's list has this module's name, or a dotted suffix of it."""
        return any(f".{name}".endswith(f".{own}") for own in self.written.get(setting, []))

    def _of(self, module: str, patterns: str, usual: str) -> Any:
        own = self.written.get(patterns, {}) if module else {}
        found = (x for pattern, x in own.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(found, self.written[usual])


def read_settings(folder: Folder) -> PeftSettings:
    """Returns a folder's settings. Raises UserError, which names it, for one that we lack."""
    written = {name: x for name, x in folder.read_json(PEFT_SETTINGS).items() if x is not None}
    written = {"r": 8, "lora_alpha": 8} | written  # PEFT's defaults.
    try:
        _require_plain_lora(written)
    except ValueError as error:
        raise UserError(
            f"{KEY}: {folder.name}/{PEFT_SETTINGS}: {error}. PEFT's merge_and_unload() can make a "
            "whole model of such an adapter, for load_parameters_path"
        ) from None
    try:
        _require_sane(written)
    except (ValueError, re.error, RecursionError, OverflowError) as error:
        raise UserError(f"{KEY}: {folder.name}/{PEFT_SETTINGS}: {error}") from None
    return PeftSettings(written)


def _require_plain_lora(written: Settings) -> None:
    require_one_of("peft_type", written.get("peft_type"), _CHOICES["peft_type"])
    for name, value in written.items():
        if name in _CHOICES:
            require_one_of(name, value, _CHOICES[name])
        elif value and name not in (*_READ, *_IMPLIED, *_IDLE):  # PEFT's variants are off if empty.
            variant = _VARIANTS.get(name, "a setting that may change the results")
            raise ValueError(f"{shorten(name)}={shorten(value)} ({variant}) is not supported")


def _require_sane(written: Settings) -> None:
    kinds = dict.fromkeys(["rank_pattern", "alpha_pattern"], dict) | {
        **dict.fromkeys(["modules_to_save", "target_parameters"], list),
        **dict.fromkeys(["use_rslora", "ensure_weight_tying"], bool),
        "base_model_name_or_path": str,
    }
    for name, kind in kinds.items():
        if not isinstance(written.get(name, kind()), kind):
            raise ValueError(f"{name}={shorten(written[name])} must be a {kind.__name__}")
    ranks, alphas = (
        {usual: written[usual]}
        | {f"{name}[{shorten(key)}]": x for key, x in written.get(name, {}).items()}
        for usual, name in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
    )
    require_sizes(ranks, *ranks, most=MAX_RANK)
    for name in alphas:
        require_between(alphas, name, 1e-9, 1e9)
    for pattern in *written.get("rank_pattern", {}), *written.get("alpha_pattern", {}):
        try:
            re.compile(f"({pattern})")
        except re.error as error:
            raise ValueError(f"{shorten(pattern)} is not a regular expression: {error}") from None
