"""Mixtral: Mistral's attention, and a mixture of experts in place of the MLP."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig, Names
from maxtext.models.families import _format, _standard, llama2
from maxtext.models.family import Family, Settings, require_one_of, require_sizes

_BLOCK = "MoeBlock_0"
_THEIRS = _format.LAYER + "block_sparse_moe."
_AS_PUBLISHED = {
    f"{_BLOCK}/gate/kernel": _THEIRS + "gate.weight",
    f"{_BLOCK}/wi_0": _THEIRS + "experts.{expert}.w1.weight",
    f"{_BLOCK}/wi_1": _THEIRS + "experts.{expert}.w3.weight",
    f"{_BLOCK}/wo": _THEIRS + "experts.{expert}.w2.weight",
}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Mixtral's layers. MaxText takes its experts' width from base_mlp_dim."""
    block = dataclasses.replace(
        _standard.llama_block(a, _standard.Traits(folds_query_scale=True)),
        feed_forward=_standard.mixture(a, _standard.mlp_as_expert_width(a)),
        feed_forward_names=Names(_BLOCK, "post_self_attention_layer_norm"),
    )
    return _standard.repeated(a, block)


class MixtralFormat(llama2.LlamaFormat):
    """transformers' Mixtral. Its other plain mixtures build on this."""

    model_type = "mixtral"
    class_name = "MixtralForCausalLM"
    defaults: Settings = {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 2**17,
    }
    default_theta = 1e6
    tensors = {
        **llama2.LlamaFormat.tensors,
        **_format.either(_AS_PUBLISHED, _format.mixture_tensors(_BLOCK)),
    }
    fixed_settings = {**llama2.LlamaFormat.fixed_settings, "router_jitter_noise": 0}
    expert_counts = "num_experts", "num_local_experts"  # transformers takes one for the other.

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        keys = super().read_settings(settings) | _format.read_experts(settings, *self.expert_counts)
        return keys | {"base_moe_mlp_dim": keys["base_mlp_dim"], "renormalize_routing": True}

    def window(self, settings: Settings) -> int:
        if size := settings.get("sliding_window"):
            require_sizes(settings, "sliding_window")
        # transformers' mask would ignore other layer types, and its cache follow them.
        kinds = settings.get("layer_types", [])
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            require_one_of("layer_types", kind, ["sliding_attention" if size else "full_attention"])
        return size or 0

    def remarks(self, settings: Settings) -> Iterable[str]:
        return _format.balance_remarks(settings)

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a, use_qk_norm=a.use_qk_norm, renormalize_routing=a.renormalize_routing is False
        )
        return self.mixture_settings(a, positions)

    def mixture_settings(self, a: Architecture, positions: int) -> Settings:
        """Returns the settings that every such mixture writes."""
        _format.refuse_export(a, routed_bias=a.routed_bias, mlp_bias=a.mlp_bias)
        return super().write_settings(a, positions) | {
            self.expert_counts[-1]: a.num_experts,
            "num_experts_per_tok": a.num_experts_per_tok,
            "sliding_window": a.sliding_window_size or None,
        }


FAMILY = Family(decoder, MixtralFormat(), keys=(*_standard.MIXTURE_KEYS, "base_moe_mlp_dim"))
