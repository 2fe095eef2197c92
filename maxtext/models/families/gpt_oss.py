"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group, Names
from maxtext.models.families import _format, _rope, _standard, _windows
from maxtext.models.family import Family, HuggingFaceFormat, Settings, Stored, require_between
from maxtext.models.layers.attention import AttentionConfig
from maxtext.models.layers.norm import NormConfig

_PERIOD = 2
_ATTENTION, _MIXTURE = "GptOssAttention", "GptOssMlp"
_ACTIVATIONS = ["sigmoid", "linear"]  # MaxText's name for the unit.
_EXPERTS = _format.LAYER + "mlp.experts."
# What transformers takes if a config.json has no rotary settings but for a theta.
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns gpt-oss's layers."""
    by_type = _windows.blocks_by_type(a, _block(a))
    blocks = tuple(by_type[kind] for kind in a.layer_types or _windows.every(_PERIOD, a.layers))
    if (size := a.inhomogeneous_layer_cycle_interval) == 1:
        return DecoderConfig(_windows.groups(blocks), blocks[0].norm)
    cycles = Group("layers", blocks[:size], a.layers // size)
    if cycles.cycle * cycles.repeats != blocks:
        raise UserError(
            f"inhomogeneous_layer_cycle_interval={size}: the {a.layers} layers and their windows "
            f"are no repeats of {size}; change base_num_decoder_layers, or set the interval to 1"
        )
    return DecoderConfig((cycles,), blocks[0].norm)


def _attention(a: Architecture) -> AttentionConfig:
    traits = _standard.Traits(takes_attention_bias=True, mixes_windows=True)
    attention = _standard.attention(a, NormConfig(a.normalization_layer_epsilon), traits)
    return dataclasses.replace(attention, out_bias=a.attention_bias, sinks=a.attention_sink)


def _block(a: Architecture) -> BlockConfig:
    if a.mlp_activations != _ACTIVATIONS or a.mlp_activations_limit <= 0:
        raise UserError(
            "decoder_block=gpt_oss needs mlp_activations=[sigmoid,linear], and an "
            "mlp_activations_limit above 0, such as 7"
        )
    if a.use_qk_norm:
        raise UserError("decoder_block=gpt_oss has no use_qk_norm; remove it")
    mixture = _standard.mixture(a, _standard.mlp_as_expert_width(a))
    experts = dataclasses.replace(
        mixture.experts, limit=a.mlp_activations_limit, slope=a.swiglu_alpha
    )
    return BlockConfig(
        _attention(a),
        dataclasses.replace(mixture, experts=experts),
        NormConfig(a.normalization_layer_epsilon),
        Names(_ATTENTION, "pre_self_attention_layer_norm"),
        Names(_MIXTURE, "post_self_attention_layer_norm"),
    )


def _gate_and_up(ours: str, theirs: str) -> dict[str, Stored]:
    """The outputs of the two projections alternate in one tensor."""
    stored = Stored(_EXPERTS + theirs, inputs_first=True, parts=2, interleaved=True)
    return {f"{_MIXTURE}/wi_{i}{ours}": dataclasses.replace(stored, part=i) for i in range(2)}


class GptOssFormat(HuggingFaceFormat):
    """transformers' gpt-oss, which uses its clamped SwiGLU whatever the setting hidden_act says."""

    model_type = "gpt_oss"
    class_name = "GptOssForCausalLM"
    fixed_keys = _format.FIXED_KEYS
    tensors = {
        **_format.OUTER_TENSORS,
        **_format.NORM_TENSORS,
        **_format.attention_tensors(_ATTENTION, biases=True),
        f"{_ATTENTION}/sinks": _format.LAYER + "self_attn.sinks",
        f"{_MIXTURE}/gate/kernel": _format.LAYER + "mlp.router.weight",
        f"{_MIXTURE}/gate/bias": _format.LAYER + "mlp.router.bias",
        **_gate_and_up("", "gate_up_proj"),
        **_gate_and_up("_bias", "gate_up_proj_bias"),
        f"{_MIXTURE}/wo": Stored(_EXPERTS + "down_proj", inputs_first=True),
        f"{_MIXTURE}/wo_bias": _EXPERTS + "down_proj_bias",
    }
    defaults: Settings = {
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
    }

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        keys = _format.read_sizes(settings)
        _format.require_fixed(settings, {"attention_dropout": 0})
        for name in "swiglu_limit", "swiglu_alpha":
            require_between(settings, name, 1e-6, 1e30)
        usual = _windows.every(_PERIOD, int(settings["num_hidden_layers"]))
        kinds = _windows.read_types(settings, usual)
        is_cyclic = kinds == usual and len(kinds) % _PERIOD == 0
        return keys | {
            "head_dim": _format.head_dim(settings),
            "attention_bias": _format.read_flag(settings, "attention_bias", default=True),
            "attention_sink": True,
            **_rope.read_settings({"rope_parameters": _USUAL_ROPE} | settings, 150_000),
            **_windows.read_settings(settings, kinds, usual),
            "inhomogeneous_layer_cycle_interval": _PERIOD if is_cyclic else 1,
            **_format.read_experts(settings, "num_experts", "num_local_experts"),
            "base_moe_mlp_dim": keys["base_mlp_dim"],
            "mlp_activations": _ACTIVATIONS,
            "mlp_activations_limit": settings.get("swiglu_limit", 7.0),
            "swiglu_alpha": settings.get("swiglu_alpha", 1.702),
            "routed_bias": True,
            "mlp_bias": True,
        }

    def remarks(self, settings: Settings) -> Iterable[str]:
        return _format.balance_remarks(settings)

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            attention_sink=not a.attention_sink,
            routed_bias=not a.routed_bias,
            mlp_bias=not a.mlp_bias,
            renormalize_routing=a.renormalize_routing is False,
        )
        rope = _rope.write_settings(a, positions)
        return _format.write_sizes(a) | {
            "head_dim": a.head_dim,
            "attention_bias": a.attention_bias,
            "num_local_experts": a.num_experts,
            "num_experts_per_tok": a.num_experts_per_tok,
            "swiglu_limit": a.mlp_activations_limit,
            "swiglu_alpha": a.swiglu_alpha,
            **rope,
            "rope_scaling": rope["rope_scaling"] or {"rope_type": "default"},  # Null means YaRN.
            **_windows.write_settings(a, _PERIOD, positions),
        }

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Undoes a folded query scale, neighbouring rotary pairs and a normalised tied head."""
        layer, _, inside = name.partition("/")
        if layer == _ATTENTION:
            return _format.export_attention(_attention(architecture), inside, x)
        return _format.export_final_norm(architecture, name, x)


_KEYS = (
    *_standard.MIXTURE_KEYS,
    "base_moe_mlp_dim",
    "attention_sink",
    "mlp_activations_limit",
    "swiglu_alpha",
    "inhomogeneous_layer_cycle_interval",
    "layer_types",
)
FAMILY = Family(decoder, GptOssFormat(), keys=_KEYS)
