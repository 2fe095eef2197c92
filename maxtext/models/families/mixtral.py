"""Mixtral: Mistral's attention, and a mixture of experts in place of the MLP."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Names
from maxtext.models.families import _format, _standard, llama2
from maxtext.models.family import Family, Settings, TensorMap, require_one_of, require_sizes

KEYS = (*_standard.MIXTURE_KEYS, "base_moe_mlp_dim", "norm_topk_prob")
BLOCK = "MoeBlock_0"  # The mixture's name in the parameter tree.
_THEIRS = _format.LAYER + "block_sparse_moe."


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Mixtral's layers."""
    return _standard.repeated(a, block(a, _standard.Traits(folds_query_scale=True)))


def block(a: Architecture, traits: _standard.Traits) -> BlockConfig:
    """Returns Llama's block with experts. MaxText takes their width from base_mlp_dim."""
    return dataclasses.replace(
        _standard.llama_block(a, traits),
        feed_forward=_standard.mixture(a, _standard.mlp_as_expert_width(a)),
        feed_forward_names=Names(BLOCK, "post_self_attention_layer_norm"),
    )


def expert_width(a: Architecture) -> int:
    """Returns the width of an expert, in this family or in qwen3_moe."""
    return a.expert_width if a.base_moe_mlp_dim > 0 else a.mlp_width


def closest_family(a: Architecture) -> str:
    """Returns the family as which this mixture is exported. See `llama2.closest_family`."""
    return "qwen3_moe" if a.use_qk_norm else "mixtral"


def _tensors(ours: str) -> TensorMap:
    """Returns a mixture's tensors as they are published, or as transformers 5 holds them."""
    published = {
        f"{ours}/gate/kernel": _THEIRS + "gate.weight",
        f"{ours}/wi_0": _THEIRS + "experts.{expert}.w1.weight",
        f"{ours}/wi_1": _THEIRS + "experts.{expert}.w3.weight",
        f"{ours}/wo": _THEIRS + "experts.{expert}.w2.weight",
    }
    fused = "block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"
    return _format.either(
        published, _format.fused_experts(ours, *fused), _format.mixture_tensors(ours)
    )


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
    has_attention_bias = False
    # The second name is that in qwen3_moe: see `closest_family`.
    tensors = {**llama2.LlamaFormat.tensors, **_tensors(BLOCK), **_tensors("moe_block")}
    fixed_settings = {**llama2.LlamaFormat.fixed_settings, "router_jitter_noise": 0}
    # transformers takes either name. The first wins, and an export has the last.
    expert_counts: Sequence[str] = "num_experts", "num_local_experts"

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        keys = super().read_settings(settings) | _format.read_experts(settings, *self.expert_counts)
        routing = {"renormalize_routing": True, "norm_topk_prob": False}
        return keys | routing | {"base_moe_mlp_dim": keys["base_mlp_dim"]}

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
            a, renormalize_routing=not _standard.renormalizes(a), mlp_only_layers=a.mlp_only_layers
        )
        return self.mixture_settings(a, positions) | {"intermediate_size": expert_width(a)}

    def mixture_settings(self, a: Architecture, positions: int) -> Settings:
        """Returns the settings that every such mixture writes."""
        _format.refuse_export(a, routed_bias=a.routed_bias, mlp_bias=a.mlp_bias)
        return super().write_settings(a, positions) | {
            self.expert_counts[-1]: a.num_experts,
            "num_experts_per_tok": a.num_experts_per_tok,
            "sliding_window": a.sliding_window_size or None,
        }


FAMILY = Family(decoder, MixtralFormat(), closest_family, KEYS)
