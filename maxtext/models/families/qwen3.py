"""Qwen3: Llama's layers, with a norm on each query and key."""

from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _format, _standard, llama2
from maxtext.models.families.qwen2 import QwenFormat
from maxtext.models.family import Family, Settings


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Qwen3's layers."""
    return _standard.repeated(a, _standard.llama_block(a, _standard.Traits(), output_dropout=False))


class Qwen3Format(QwenFormat):
    """transformers' Qwen3."""

    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    tensors = {**QwenFormat.tensors, **_format.qk_norm_tensors()}

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        return super().read_settings({"head_dim": 128} | settings) | {"use_qk_norm": True}


FAMILY = Family(decoder, Qwen3Format(), llama2.closest_family, keys=llama2.KEYS)
