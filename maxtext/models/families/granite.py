"""Granite: Llama's layers, with constant multipliers in four places. MaxText does not have it."""

import dataclasses
from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig
from maxtext.models.families import _format, _standard, llama2
from maxtext.models.family import Family, Settings, require_between

# Our keys have the names of transformers' settings.
KEYS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Granite's layers."""
    return with_multipliers(a, _standard.llama_block(a, _standard.Traits()))


def with_multipliers(a: Architecture, block: BlockConfig) -> DecoderConfig:
    """Returns a decoder whose layers are all this block of Llama's, with the four multipliers."""
    block = dataclasses.replace(
        block,
        mixer=dataclasses.replace(block.mixer, scale=a.attention_multiplier),  # type: ignore[type-var]
        residual_multiplier=a.residual_multiplier,
    )
    return dataclasses.replace(
        _standard.repeated(a, block),
        embedding_multiplier=a.embedding_multiplier,
        logit_multiplier=1 / a.logits_scaling,
    )


def read_multipliers(settings: Settings) -> dict[str, Any]:
    """Returns the four keys. In transformers each is 1 by default, even that of the scores."""
    for name in KEYS:
        require_between(settings, name, 1e-9, 1e9)
    return {name: settings.get(name, 1.0) for name in KEYS}


def write_multipliers(a: Architecture) -> Settings:
    """Returns the four settings. Raises UserError for a key that no Granite has."""
    _format.refuse_export(a, use_qk_norm=a.use_qk_norm, sliding_window_size=a.sliding_window_size)
    scale = {"attention_multiplier": a.attention_multiplier or a.head_dim**-0.5}
    return {name: getattr(a, name) for name in KEYS} | scale


class GraniteFormat(llama2.LlamaFormat):
    """transformers' Granite."""

    model_type = "granite"
    class_name = "GraniteForCausalLM"

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        return super().read_settings(settings) | read_multipliers(settings)

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        return super().write_settings(architecture, positions) | write_multipliers(architecture)


FAMILY = Family(decoder, GraniteFormat(), keys=(*KEYS, "qkvo_bias"))
