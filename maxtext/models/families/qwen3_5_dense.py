"""The text model of the dense Qwen3.5, which MaxText lacks: Qwen3-Next's mixers, with MLPs."""

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _hybrid, _standard
from maxtext.models.family import Family, Settings


def decoder(a: Architecture) -> DecoderConfig:
    """Returns the layers."""
    return _hybrid.decoder(a, [_standard.mlp(a, a.mlp_width)] * a.layers, split_projections=True)


class Qwen35Format(_hybrid.HybridFormat):
    """transformers' Qwen3.5, alone or beside a vision tower."""

    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    other_types = ("qwen3_5",)
    other_classes = ("Qwen3_5ForConditionalGeneration",)
    defaults: Settings = {
        **_hybrid.HybridFormat.defaults,
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    }
    tensors = _hybrid.tensors("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    other_prefixes = {"model.": ("model.language_model.",)}


FAMILY = Family(decoder, Qwen35Format(), keys=_hybrid.KEYS)
