"""The layers and the Hugging Face format that Qwen3-Next and Qwen3.5 share.

These hybrids mix gated delta nets with layers of gated attention. Their norms multiply by 1 +
scale, except for the one inside a delta net.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import numpy as np

from maxtext.errors import UserError
from maxtext.models.architecture import MAX_LAYERS, MAX_TAPS, Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group, Names
from maxtext.models.families import _format, _rope, _standard, _windows
from maxtext.models.families._format import LAYER
from maxtext.models.families._windows import GLOBAL
from maxtext.models.family import (
    HuggingFaceFormat,
    Settings,
    TensorMap,
    require_between,
    require_sizes,
)
from maxtext.models.layers.base import LayerConfig, MixerConfig
from maxtext.models.layers.delta_net import DeltaNetConfig
from maxtext.models.layers.gated_attention import GatedAttentionConfig
from maxtext.models.layers.mixture import GatedMixtureConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.layers.rope import RopeConfig

LINEAR: Final = "linear_attention"
# Of a delta net: transformers' setting, our key, and the most that it may be.
_SIZES = (
    ("linear_num_key_heads", "gdn_num_key_heads", 2**12),
    ("linear_num_value_heads", "gdn_num_value_heads", 2**12),
    ("linear_key_head_dim", "gdn_key_head_dim", 2**13),
    ("linear_value_head_dim", "gdn_value_head_dim", 2**13),
    ("linear_conv_kernel_dim", "gdn_conv_kernel_dim", MAX_TAPS),
)
KEYS = (
    *(key for _, key, _ in _SIZES),
    *("gdn_conv_activation", "use_qk_norm_in_gdn", "partial_rotary_factor", "qkvo_bias"),
    *("layer_types", "inhomogeneous_layer_cycle_interval"),
)
MIXTURE_KEYS = (
    *("num_experts", "num_experts_per_tok", "base_moe_mlp_dim", "shared_expert_dim"),
    *("shared_experts", "renormalize_routing", "norm_topk_prob"),
)
_ATTENTION, EXPERTS = "attention/attention", "mlp/routed_experts"  # Their paths in a block.


def decoder(
    a: Architecture, feed_forwards: Sequence[LayerConfig], split_projections: bool
) -> DecoderConfig:
    """Returns the layers, with one of `feed_forwards` in each."""
    norm = NormConfig(a.normalization_layer_epsilon, adds_one=True)
    mixers: dict[str, MixerConfig] = {
        GLOBAL: _attention(a, norm),
        LINEAR: _delta_net(a, split_projections),
    }
    names = Names("attention", "input_layernorm"), Names("mlp", "post_attention_layernorm")
    blocks = [
        BlockConfig(mixers[kind], feed_forward, norm, *names, output_dropout=False)
        for kind, feed_forward in zip(layer_types(a), feed_forwards, strict=True)
    ]
    cycle = blocks[: a.inhomogeneous_layer_cycle_interval]
    if blocks != cycle * (repeats := len(blocks) // len(cycle)):
        return DecoderConfig(_windows.groups(blocks), norm)
    return DecoderConfig((Group("layers", tuple(cycle), repeats, block_name="layer"),), norm)


def layer_types(a: Architecture) -> list[str]:
    """Returns the type of each layer."""
    _windows.require_types(a, LINEAR)
    if not a.layer_types and a.inhomogeneous_layer_cycle_interval == 1:
        raise UserError(
            f"inhomogeneous_layer_cycle_interval=1 would give decoder_block={a.decoder_block} "
            "attention in every layer, and no delta net; set it to 4, as the published models "
            "have it, or give layer_types"
        )
    usual = _windows.every(a.inhomogeneous_layer_cycle_interval, a.layers, LINEAR)
    return list(a.layer_types) or usual


def mixture(a: Architecture) -> GatedMixtureConfig:
    """Returns the experts, beside the one that every token takes."""
    _standard.require_expert_width(a)
    if a.shared_experts > 1:
        raise UserError(
            f"shared_experts={a.shared_experts}: decoder_block={a.decoder_block} always has one; "
            "remove the key, and give its width as shared_expert_dim"
        )
    shared = _standard.mlp(a, _shared_width(a))
    return GatedMixtureConfig(_standard.mixture(a, a.expert_width), shared)


def _shared_width(a: Architecture) -> int:
    return a.shared_expert_dim if a.shared_expert_dim > 0 else a.expert_width


def _partial_rope(a: Architecture) -> RopeConfig:
    return dataclasses.replace(_rope.from_keys(a), share=a.partial_rotary_factor)


def _attention(a: Architecture, norm: NormConfig) -> GatedAttentionConfig:
    for key in "fused_qkv", "fold_query_scale", "sliding_window_size":
        if getattr(a, key):
            raise UserError(f"{key} does not act in decoder_block={a.decoder_block}; remove it")
    rope = _partial_rope(a)
    if (rotated := rope.rotated(a.head_dim)) % 2 or not rotated:
        raise UserError(
            f"partial_rotary_factor={a.partial_rotary_factor} of head_dim={a.head_dim} is "
            f"{rotated} elements, which must be even and above 0, as they rotate in pairs"
        )
    # With use_qk_norm, MaxText takes its plain norm for the queries and keys.
    qk_norm = dataclasses.replace(norm, adds_one=not a.use_qk_norm)
    plain = _standard.attention(a, qk_norm, _standard.Traits(normalizes_qk=True))
    return GatedAttentionConfig(**vars(dataclasses.replace(plain, rope=rope)))


def _delta_net(a: Architecture, split_projections: bool) -> DeltaNetConfig:
    if a.gdn_num_value_heads % a.gdn_num_key_heads:
        raise UserError(
            f"gdn_num_key_heads={a.gdn_num_key_heads} must divide "
            f"gdn_num_value_heads={a.gdn_num_value_heads}"
        )
    return DeltaNetConfig(
        key_heads=a.gdn_num_key_heads,
        value_heads=a.gdn_num_value_heads,
        key_size=a.gdn_key_head_dim,
        value_size=a.gdn_value_head_dim,
        taps=a.gdn_conv_kernel_dim,
        norm=NormConfig(a.normalization_layer_epsilon, keeps_float32=True),  # As it is published.
        activation=a.gdn_conv_activation,
        normalizes_qk=a.use_qk_norm_in_gdn,
        split_projections=split_projections,
    )


def tensors(*projections: str) -> TensorMap:
    """Returns the tensors of a model whose delta nets have these input projections."""
    kernels = *projections, "conv1d", "out_proj"
    delta_net = {f"{name}/kernel": f"{name}.weight" for name in kernels}
    delta_net |= {"A_log": "A_log", "dt_bias": "dt_bias", "norm/rms_norm/scale": "norm.weight"}
    return {
        **_format.OUTER_TENSORS,
        "input_layernorm/scale": LAYER + "input_layernorm.weight",
        "post_attention_layernorm/scale": LAYER + "post_attention_layernorm.weight",
        **{f"attention/{ours}": f"{LAYER}linear_attn.{x}" for ours, x in delta_net.items()},
        **_format.attention_tensors(_ATTENTION, biases=True),
        **_format.qk_norm_tensors(_ATTENTION),
        **_format.mlp_tensors(),
        **_format.mixture_tensors(EXPERTS),
        **_format.mlp_tensors("mlp/shared_expert", "mlp.shared_expert"),
        "mlp/shared_expert_gate/kernel": LAYER + "mlp.shared_expert_gate.weight",
    }


class HybridFormat(HuggingFaceFormat):
    """The config.json settings of a hybrid's delta nets and attention.

    An export has the text model alone, without any vision tower.
    """

    defaults: Settings = {
        "num_attention_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 2**15,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    skipped: Sequence[str] = "mtp.*", "model.visual.*"  # The first predict further tokens.
    prefixes_with_images: Mapping[str, str] = {}
    # No shape tells how a delta net's keys divide into heads.
    fixed_keys: Sequence[str] = (
        *_format.FIXED_KEYS,
        *("use_qk_norm", "use_qk_norm_in_gdn", "gdn_split_projections", "gdn_conv_activation"),
        *("gdn_num_key_heads", "gdn_key_head_dim"),
    )

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        sizes, activation = _format.read_sizes(settings), _format.read_activation(settings)
        _format.require_fixed(settings, {"attention_dropout": 0})
        return sizes | {
            "head_dim": _format.head_dim(settings),
            "mlp_activations": [activation, "linear"],
            "use_qk_norm": False,
            "attention_bias": False,
            "qkvo_bias": _format.read_flag(settings, "attention_bias"),
            "attention_type": "global",
            "sliding_window_size": 0,
            "gdn_conv_activation": activation,
            "use_qk_norm_in_gdn": True,
            "gdn_split_projections": False,
            **_read_delta_net(settings),
            **_read_layer_types(settings),
            **_read_rope(settings),
        }

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            use_qk_norm_in_gdn=not a.use_qk_norm_in_gdn,
            gdn_conv_activation=a.gdn_conv_activation != a.mlp_activations[0],
        )
        own = {
            "head_dim": a.head_dim,
            "hidden_act": _format.write_activation(a),
            "attention_bias": a.qkvo_bias,
            "partial_rotary_factor": a.partial_rotary_factor,
            "layer_types": layer_types(a),
            **{setting: getattr(a, key) for setting, key, _ in _SIZES},
        }
        return _format.write_sizes(a) | own | _rope.write_settings(a, positions)

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Undoes neighbouring rotary pairs, plain norms of heads, and a normalised tied head."""
        a, module = architecture, name.removeprefix(f"{_ATTENTION}/").partition("/")[0]
        if module not in ("query", "key", "query_norm", "key_norm"):
            return _format.export_final_norm(a, name, x, adds_one=True)
        if (rope := _partial_rope(a)).interleaved:
            pairs, rest = np.split(x, [rope.rotated(a.head_dim)], axis=-1)
            x = np.concatenate([pairs[..., ::2], pairs[..., 1::2], rest], -1)
        return x - 1 if a.use_qk_norm and module.endswith("_norm") else x


class HybridMixtureFormat(HybridFormat):
    """Adds the settings of the experts to `HybridFormat`."""

    defaults: Settings = {
        **HybridFormat.defaults,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        shared = "shared_expert_intermediate_size"
        require_sizes(settings, shared, most=_format.SIZE_LIMITS["intermediate_size"])
        return super().read_settings(settings) | {
            **_format.read_experts(settings, "num_experts"),
            "base_moe_mlp_dim": settings["moe_intermediate_size"],
            "shared_expert_dim": settings[shared],
            "renormalize_routing": True,
            "norm_topk_prob": False,
        }

    def remarks(self, settings: Settings) -> Iterable[str]:
        return _format.balance_remarks(settings)

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        return super().write_settings(a, positions) | {
            "num_experts": a.num_experts,
            "num_experts_per_tok": a.num_experts_per_tok,
            "moe_intermediate_size": a.expert_width,
            "shared_expert_intermediate_size": _shared_width(a),
        }


def _read_delta_net(settings: Settings) -> dict[str, Any]:
    for setting, _, most in _SIZES:
        require_sizes(settings, setting, most=most)
    key_heads, heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    if heads % key_heads:
        raise ValueError(
            f"linear_num_key_heads={key_heads} must divide linear_num_value_heads={heads}"
        )
    return {key: settings[setting] for setting, key, _ in _SIZES}


def _read_layer_types(settings: Settings) -> dict[str, Any]:
    """Returns the interval that makes the layers' types, or else the types themselves."""
    require_sizes(settings, "full_attention_interval", most=MAX_LAYERS)
    layers = int(settings["num_hidden_layers"])
    usual = _windows.every(settings.get("full_attention_interval", 4), layers, LINEAR)
    kinds = _windows.read_types(settings, usual, LINEAR)
    interval = kinds.index(GLOBAL) + 1 if GLOBAL in kinds else 1
    is_implied = interval > 1 and kinds == _windows.every(interval, layers, LINEAR)
    return {
        "inhomogeneous_layer_cycle_interval": interval,
        "layer_types": [] if is_implied else kinds,
    }


def _read_rope(settings: Settings) -> dict[str, Any]:
    """Returns the rotary keys. It ignores the mrope_* settings, which have no effect on text."""
    require_sizes(settings, "max_position_embeddings")
    rope = {"partial_rotary_factor": 0.25} | _rope.parameters(settings)
    require_between(rope, "partial_rotary_factor", 1e-4, 1)
    share = {"partial_rotary_factor": rope.pop("partial_rotary_factor")}
    return _rope.read_parameters(rope, settings.get("max_position_embeddings")) | share
