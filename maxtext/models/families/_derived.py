"""A user's model family, which is a packaged one with other layers in its blocks."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from maxtext.errors import UserError, shorten
from maxtext.models import families
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig
from maxtext.models.families import _windows
from maxtext.models.family import Family, HuggingFaceFormat, Settings
from maxtext.models.layers.base import LayerConfig, LayerOptions, MixerConfig

ChangeBlock = Callable[[BlockConfig, int, Architecture], BlockConfig]


def derive_family(
    base: str,
    change_block: ChangeBlock,
    *,
    model_type: str = "",
    tensors: Mapping[str, str] | None = None,
) -> Family:
    """Returns a model family that is a packaged one with layers of your own.

    List it in `JobDefinition.families`, and select it with the key `decoder_block`. It takes the
    same architecture keys as its base, and is sharded, scanned and saved in the same way.

    Args:
      base: The packaged family to start from, such as `"llama2"` or `"qwen3"`.
      change_block: Is called as `change_block(block, number, keys)` for each block of the model,
        and returns the block to use. The block is a frozen dataclass, so use `dataclasses.replace`
        to give it another `feed_forward` or `mixer` (the attention layer). `number` counts from 0,
        and `keys` has the architecture keys, such as `keys.base_mlp_dim`. A model with a mixer of
        your own can be trained and scored, but it cannot generate.
      model_type: Gives the family a Hugging Face format with this `model_type` and the base's
        settings, so that it can be exported and loaded again.
      tensors: For that format, the tensor name of each weight that the base lacks, by its path in a
        block, as in `{"mlp/gate": "model.layers.{layer}.mlp.gate"}`.
    """
    if base not in families.packaged():
        raise UserError(
            f"derive_family: {shorten(base)} must be one of {', '.join(families.packaged())}"
        )
    usual = families.get(base)
    if tensors and not model_type:
        raise UserError("derive_family: tensors belong to a Hugging Face format; add model_type")
    names = list((tensors or {}).values())
    if wrong := [name for name in names if "{layer}" not in str(name) or names.count(name) > 1]:
        raise UserError(
            f"derive_family: each weight needs a tensor name of its own with {{layer}} in it, for "
            f"the number of its block, unlike {shorten(wrong[0])}"
        )
    layout = _DerivedFormat(base, model_type, tensors or {}) if model_type else None
    return Family(functools.partial(_decoder, base, change_block), layout, keys=usual.keys)


def _as_base(keys: Architecture, base: str) -> Architecture:
    return keys.model_copy(update={"decoder_block": base})


def _decoder(base: str, change_block: ChangeBlock, keys: Architecture) -> DecoderConfig:
    usual = families.get(base).decoder(_as_base(keys, base))
    blocks = [block for group in usual.groups for block in group.cycle * group.repeats]
    changed = [_checked(change_block(block, number, keys)) for number, block in enumerate(blocks)]
    return dataclasses.replace(usual, groups=_windows.groups(changed))


def _checked(block: Any) -> BlockConfig:
    """Returns what `change_block` has returned, or raises UserError if it is no usable block."""
    if not isinstance(block, BlockConfig):
        raise UserError(f"change_block must return a block, not {shorten(block)}")
    for name in "mixer", "feed_forward":
        layer = getattr(block, name)
        if not isinstance(layer, LayerConfig):
            raise UserError(f"a block's {name} must be a LayerConfig, not {shorten(layer)}")
        if not _is_hashed_by_value(layer):
            raise UserError(
                f"{type(layer).__name__} must be a `@dataclasses.dataclass(frozen=True)` with "
                "hashable fields, so that equal blocks are compiled once"
            )
    if isinstance(block.mixer, MixerConfig):
        return block
    return dataclasses.replace(block, mixer=_WithoutCache(block.mixer))


def _is_hashed_by_value(layer: LayerConfig) -> bool:
    try:
        return dataclasses.is_dataclass(layer) and hash(layer) == hash(dataclasses.replace(layer))
    except TypeError:
        return False


@dataclasses.dataclass(frozen=True)
class _WithoutCache(MixerConfig):
    """A user's layer in the place of attention. It has no cache, so it cannot decode."""

    layer: LayerConfig

    def build(self, width: int, options: LayerOptions) -> Any:
        return self.layer.build(width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        return self.layer.multiply_adds(width, length)

    def cache_shapes(self, *arguments: Any, **named: Any) -> NoReturn:
        raise UserError(
            f"a model with the mixer {type(self.layer).__name__} cannot generate, as that has no "
            "cache. It can be trained and scored; in a run, set sample_after_training=False"
        )

    fork = cache_shapes


class _DerivedFormat(HuggingFaceFormat):
    """The base's format, under another model_type and with more tensors."""

    def __init__(self, base: str, model_type: str, tensors: Mapping[str, str]) -> None:
        formats = {name: families.get(name).huggingface for name in families.packaged()}
        if not (usual := formats[base]):
            raise UserError(f"derive_family: {base} has no Hugging Face format; remove model_type")
        if any(model_type in (x.model_type, *x.other_types) for x in formats.values() if x):
            raise UserError(
                f"derive_family: transformers would misread a model of model_type={model_type!r} "
                "with your layers; choose a new name"
            )
        self._base, self._usual = base, usual
        self.model_type = model_type
        self.class_name = f"{model_type.title().replace('_', '')}ForCausalLM"
        self.tensors = {**usual.tensors, **tensors}
        self.defaults, self.nullable = usual.defaults, usual.nullable
        self.positions_setting, self.fixed_keys = usual.positions_setting, usual.fixed_keys
        self.skipped, self.skips_later_layers = usual.skipped, usual.skips_later_layers
        self.other_prefixes = usual.other_prefixes

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        return self._usual.read_settings(settings | {"model_type": self._usual.model_type})

    def remarks(self, settings: Settings) -> Iterable[str]:
        return self._usual.remarks(settings)

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        settings = self._usual.write_settings(_as_base(architecture, self._base), positions)
        return settings | {"model_type": self.model_type, "architectures": [self.class_name]}

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        if name not in self._usual.tensors:
            return x
        return self._usual.export_weight(_as_base(architecture, self._base), name, x)
