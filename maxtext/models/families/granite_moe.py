"""Granite's mixtures: Mixtral's layers, with Granite's multipliers. MaxText does not have them."""

from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _format, _standard, granite, llama2, mixtral
from maxtext.models.family import Family, Settings

_OURS, _THEIRS = mixtral.BLOCK, "block_sparse_moe."
_AS_PUBLISHED = {
    f"{_OURS}/gate/kernel": _format.LAYER + _THEIRS + "router.layer.weight",
    **_format.fused_experts(
        _OURS, _THEIRS + "input_linear.weight", _THEIRS + "output_linear.weight"
    ),
}
_AS_IN_VERSION_5 = {
    f"{_OURS}/gate/kernel": _format.LAYER + _THEIRS + "router.weight",
    **_format.fused_experts(_OURS, _THEIRS + "experts.gate_up_proj", _THEIRS + "experts.down_proj"),
}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns the layers."""
    return granite.with_multipliers(a, mixtral.block(a, _standard.Traits()))


class GraniteMoeFormat(mixtral.MixtralFormat):
    """transformers' GraniteMoe."""

    model_type = "granitemoe"
    class_name = "GraniteMoeForCausalLM"
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 2048}
    default_theta = 10_000
    has_attention_bias = True
    tensors = {**llama2.LlamaFormat.tensors, **_format.either(_AS_PUBLISHED, _AS_IN_VERSION_5)}
    expert_counts = ("num_local_experts",)

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        return super().read_settings(settings) | granite.read_multipliers(settings)

    def window(self, settings: Settings) -> int:
        return 0

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        multipliers = granite.write_multipliers(architecture)
        return super().write_settings(architecture, positions) | multipliers


FAMILY = Family(decoder, GraniteMoeFormat(), keys=(*mixtral.KEYS, *granite.KEYS, "qkvo_bias"))
