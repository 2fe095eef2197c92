"""Qwen3's mixtures: its attention, and experts in place of the MLP in all layers or in some."""

import dataclasses
from typing import Any

from maxtext.errors import UserError, shorten
from maxtext.models.architecture import MAX_LAYERS, Architecture
from maxtext.models.config import DecoderConfig, Names
from maxtext.models.families import _format, _standard, _windows, mixtral
from maxtext.models.families.qwen3 import Qwen3Format
from maxtext.models.family import Family, Settings, require_sizes

_BLOCK = "moe_block"


def decoder(a: Architecture) -> DecoderConfig:
    """Returns the layers. Those in mlp_only_layers have an MLP of base_mlp_dim."""
    _standard.require_expert_width(a)
    without_experts = dense_layers(a)
    dense = _standard.llama_block(a, _standard.Traits(), output_dropout=False)
    sparse = dataclasses.replace(
        dense,
        feed_forward=_standard.mixture(a, a.expert_width),
        feed_forward_names=Names(_BLOCK, dense.feed_forward_names.pre_norm),
    )
    if not without_experts:
        return _standard.repeated(a, sparse)
    blocks = [dense if layer in without_experts else sparse for layer in range(a.layers)]
    return DecoderConfig(_windows.groups(blocks), dense.norm)


def dense_layers(a: Architecture) -> set[int]:
    """Returns mlp_only_layers. Raises UserError if the model lacks one of them."""
    if max(a.mlp_only_layers, default=0) >= a.layers:
        raise UserError(
            f"mlp_only_layers={shorten(a.mlp_only_layers)}: the layers are numbered from 0 to "
            f"{a.layers - 1}; remove the others, or raise base_num_decoder_layers"
        )
    return set(a.mlp_only_layers)


class Qwen3MoeFormat(mixtral.MixtralFormat):
    """transformers' Qwen3-MoE. Unlike in the dense Qwen3, a window is on all layers or on none."""

    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    defaults = {
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 2**15,
    }
    default_theta = 10_000
    has_attention_bias = True
    tensors = {
        **Qwen3Format.tensors,
        **_format.mixture_tensors(_BLOCK),
        **_format.mixture_tensors(mixtral.BLOCK),  # See `mixtral.closest_family`.
    }
    expert_counts = "num_local_experts", "num_experts"

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        return super().read_settings(settings) | {
            "use_qk_norm": True,
            "base_moe_mlp_dim": settings["moe_intermediate_size"],
            "renormalize_routing": _format.read_flag(settings, "norm_topk_prob"),
            "mlp_only_layers": read_dense_layers(settings),
        }

    def window(self, settings: Settings) -> int:
        is_used = _format.read_flag(settings, "use_sliding_window")
        return super().window(settings if is_used else settings | {"sliding_window": None})

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        return self.mixture_settings(a, positions) | {
            "moe_intermediate_size": mixtral.expert_width(a),
            "norm_topk_prob": _standard.renormalizes(a),
            "decoder_sparse_step": 1,
            "mlp_only_layers": sorted(set(a.mlp_only_layers)),
            "use_sliding_window": bool(a.sliding_window_size),
        }


def read_dense_layers(settings: Settings) -> list[int]:
    """Returns the layers that either mlp_only_layers or decoder_sparse_step gives no experts."""
    require_sizes(settings, "decoder_sparse_step", most=MAX_LAYERS)
    listed, step = settings.get("mlp_only_layers", []), settings.get("decoder_sparse_step", 1)
    if not (isinstance(listed, list) and all(type(layer) is int for layer in listed)):
        raise ValueError(f"mlp_only_layers={shorten(listed)} must be a list of layers' numbers")
    layers = range(int(settings["num_hidden_layers"]))
    return [layer for layer in layers if layer in listed or (layer + 1) % step]


_KEYS = *mixtral.KEYS, "mlp_only_layers", "qkvo_bias"
FAMILY = Family(decoder, Qwen3MoeFormat(), mixtral.closest_family, _KEYS)
