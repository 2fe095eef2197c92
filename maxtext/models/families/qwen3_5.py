"""The text model of Qwen3.5's mixtures. Its layers are Qwen3-Next's.

Only the matrices of a delta net's input differ. MaxText keeps them as Qwen3-Next does, and
transformers has four, which a model from its files keeps, so that PEFT's adapters fit them.
"""

from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _format, _hybrid, _standard
from maxtext.models.families.qwen3_5_dense import Qwen35Format
from maxtext.models.family import Family, Settings


def decoder(a: Architecture) -> DecoderConfig:
    """Returns the layers."""
    return _hybrid.decoder(a, [_hybrid.mixture(a)] * a.layers, a.gdn_split_projections)


def closest_family(a: Architecture) -> str:
    """Returns the family whose class in transformers has this model's matrices."""
    return "qwen3_5" if a.gdn_split_projections else "qwen3_next"


class Qwen35MoeFormat(_hybrid.HybridMixtureFormat):
    """transformers' Qwen3.5-MoE, alone or beside a vision tower."""

    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    other_types = ("qwen3_5_moe",)
    other_classes = ("Qwen3_5MoeForConditionalGeneration",)
    defaults: Settings = {
        **_hybrid.HybridMixtureFormat.defaults,
        "vocab_size": 248_320,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    # The published files have all of a layer's experts in two tensors.
    tensors = _format.either(
        _format.fused_experts(_hybrid.EXPERTS, "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        Qwen35Format.tensors,
    )
    other_prefixes = Qwen35Format.other_prefixes

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        # No layer has a plain MLP. MaxText's files give base_mlp_dim the experts' width.
        settings = settings | {"intermediate_size": settings["moe_intermediate_size"]}
        return super().read_settings(settings) | {"gdn_split_projections": True}

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(a, renormalize_routing=not _standard.renormalizes(a))
        settings = super().write_settings(a, positions)
        del settings["intermediate_size"]
        return settings


_KEYS = *_hybrid.KEYS, *_hybrid.MIXTURE_KEYS, "gdn_split_projections"
FAMILY = Family(decoder, Qwen35MoeFormat(), closest_family, _KEYS)
