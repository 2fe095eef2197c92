"""DeepSeek-V2 and V3, and Kimi K2: latent attention, some dense layers, and then mixtures."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from maxtext.errors import UserError, refuse
from maxtext.models.architecture import MAX_EXPERTS, MAX_LAYERS, Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group, Names
from maxtext.models.families import _format, _rope, _standard
from maxtext.models.family import (
    Family,
    HuggingFaceFormat,
    Settings,
    require_between,
    require_one_of,
    require_sizes,
)
from maxtext.models.layers.latent_attention import LatentAttentionConfig
from maxtext.models.layers.mixture import SharedMixtureConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.layers.rope import yarn_magnitude
from maxtext.models.layers.router import RouterConfig

_KEYS = (
    *_standard.MIXTURE_KEYS,
    *("base_moe_mlp_dim", "first_num_dense_layers", "shared_experts", "routed_score_func"),
    *("routed_scaling_factor", "n_routing_groups", "topk_routing_group", "q_lora_rank"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "mscale"),
    "latent_norm_epsilon",
)
_BLOCK = "DeepSeekMoeBlock_0"
_ATTENTION_TENSORS = {
    "query/kernel": "q_proj.weight",
    "wq_a/kernel": "q_a_proj.weight",
    "wq_a/bias": "q_a_proj.bias",
    "q_norm/scale": "q_a_layernorm.weight",
    "wq_b/kernel": "q_b_proj.weight",
    "wkv_a/kernel": "kv_a_proj_with_mqa.weight",
    "wkv_a/bias": "kv_a_proj_with_mqa.bias",
    "kv_norm/scale": "kv_a_layernorm.weight",
    "wkv_b/kernel": "kv_b_proj.weight",
    "out/kernel": "o_proj.weight",
    "out/bias": "o_proj.bias",
}
_HEAD_SIZES = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_THEIR_EPSILON = 1e-6  # Of the latents' norms, whatever rms_norm_eps is.
# What transformers' two classes assume, and the values to which each is fixed.
_V2_DEFAULTS = {"first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2}
_V2_FIXED = {"scoring_func": "softmax", "norm_topk_prob": False}
_V3_DEFAULTS = {
    **{"first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1},
    **{"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    **{"norm_topk_prob": True, "max_position_embeddings": 4096},
}
_V3_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_FIXED = {"moe_layer_freq": 1, "mlp_bias": False, "attention_dropout": 0}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns DeepSeek's layers."""
    refuse(a.conflicts())
    refuse(_conflicts(a))
    norm, mlp = NormConfig(a.normalization_layer_epsilon), _standard.mlp(a, a.mlp_width)
    dense = BlockConfig(_attention(a), mlp, norm)
    routed = dataclasses.replace(_standard.mixture(a, a.expert_width), router=_router(a))
    shared = _standard.mlp(a, a.shared_experts * a.expert_width) if a.shared_experts else None
    sparse = dataclasses.replace(
        dense,
        feed_forward=SharedMixtureConfig(routed, shared),
        feed_forward_names=Names(_BLOCK, dense.feed_forward_names.pre_norm),
    )
    groups = (
        Group("dense_layers", (dense,), a.first_num_dense_layers),
        Group("moe_layers", (sparse,), a.layers - a.first_num_dense_layers),
    )
    return DecoderConfig(tuple(group for group in groups if group.repeats), norm)


def _score_gain(a: Architecture) -> float:
    """Returns what YaRN multiplies the scores by. MaxText does so whatever rope_type is."""
    is_extended = a.max_position_embeddings > a.original_max_position_embeddings
    return yarn_magnitude(a.rope_factor, a.mscale) ** 2 if is_extended else 1.0


def _attention(a: Architecture) -> LatentAttentionConfig:
    return LatentAttentionConfig(
        a.heads,
        query_rank=a.q_lora_rank,
        rank=a.kv_lora_rank,
        plain_size=a.qk_nope_head_dim,
        rotated_size=a.qk_rope_head_dim,
        value_size=a.v_head_dim,
        rope=_rope.from_keys(a),
        norm=NormConfig(a.latent_norm_epsilon or a.normalization_layer_epsilon),
        scale=(a.qk_nope_head_dim + a.qk_rope_head_dim) ** -0.5 * _score_gain(a),
        bias=a.attention_bias,
    )


def _router(a: Architecture) -> RouterConfig:
    """V3 takes sigmoids, and scores a group by two experts. V2 takes a softmax, and one expert."""
    is_v3, groups = a.routed_score_func == "sigmoid", max(1, a.n_routing_groups)
    return RouterConfig(
        a.num_experts_per_tok,
        score="sigmoid" if is_v3 else "softmax",
        renormalize=is_v3 if a.renormalize_routing is None else a.renormalize_routing,
        scale=a.routed_scaling_factor,
        bias="choice" if a.routed_bias else "",
        groups=groups,
        chosen_groups=max(1, a.topk_routing_group),
        group_leaders=min(2 if is_v3 else 1, a.num_experts // groups),
    )


def _conflicts(a: Architecture) -> Iterator[str]:
    needs = "decoder_block=deepseek needs"
    if a.attention_type != "mla":
        yield f"{needs} attention_type=mla, not {a.attention_type}"
    if a.heads != a.kv_heads:
        yield f"{needs} base_num_kv_heads to equal base_num_query_heads={a.base_num_query_heads}"
    for key in "fused_qkv", "use_qk_norm", "fold_query_scale", "sliding_window_size":
        if getattr(a, key):
            yield f"{key}={getattr(a, key)} would not act in latent attention; remove it"
    if a.qk_rope_head_dim % 2:
        yield f"qk_rope_head_dim={a.qk_rope_head_dim} must be even, as its elements rotate in pairs"
    if a.first_num_dense_layers > a.layers:
        yield (
            f"first_num_dense_layers={a.first_num_dense_layers} is more than the model's "
            f"{a.layers} layers; lower it, or raise base_num_decoder_layers"
        )
    if a.base_moe_mlp_dim < 1:
        yield f"{needs} base_moe_mlp_dim, the width of an expert"
    if not a.routed_score_func:
        yield f"{needs} routed_score_func=sigmoid, as in V3, or softmax, as in V2"
    yield from _conflicts_of_groups(a)


def _conflicts_of_groups(a: Architecture) -> Iterator[str]:
    groups, chosen = a.n_routing_groups, a.topk_routing_group
    given, fix = f"n_routing_groups={groups} and topk_routing_group={chosen}", "or set both to -1"
    if (groups < 0) != (chosen < 0) or chosen > groups:
        yield f"{given}: a token takes from 1 to all of the groups; correct one, {fix}"
    elif groups > 0 and a.num_experts % groups:
        yield f"{given}: the groups must divide num_experts={a.num_experts}; correct one, {fix}"
    elif groups > 0 and a.num_experts // groups * chosen < a.num_experts_per_tok:
        yield (
            f"{given} leave a token fewer experts than num_experts_per_tok="
            f"{a.num_experts_per_tok}; correct one, {fix}"
        )


class DeepseekFormat(HuggingFaceFormat):
    """transformers' DeepSeek-V3, which Kimi K2 is too, and V2. They differ in their routers."""

    model_type = "deepseek_v3"
    class_name = "DeepseekV3ForCausalLM"
    other_types = "deepseek_v2", "kimi_k2"
    other_classes = ("DeepseekV2ForCausalLM",)
    defaults: Settings = {"q_lora_rank": 1536, **_HEAD_SIZES}
    nullable = "q_lora_rank", "n_group", "topk_group", "norm_topk_prob", "rope_interleave"
    tensors = {
        **_format.OUTER_TENSORS,
        **_format.NORM_TENSORS,
        **{
            f"self_attention/{ours}": f"{_format.LAYER}self_attn.{theirs}"
            for ours, theirs in _ATTENTION_TENSORS.items()
        },
        **_format.mlp_tensors(),
        **_format.mlp_tensors(f"{_BLOCK}/shared_experts", "mlp.shared_experts"),
        **_format.mixture_tensors(f"{_BLOCK}/MoeBlock_0"),
        f"{_BLOCK}/MoeBlock_0/gate/bias": _format.LAYER + "mlp.gate.e_score_correction_bias",
    }
    skips_later_layers = True
    fixed_keys = *_format.FIXED_KEYS, "routed_score_func"

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        is_v2 = settings["model_type"] == "deepseek_v2"
        settings = (_V2_DEFAULTS if is_v2 else _V3_DEFAULTS) | settings
        _format.require_fixed(settings, _FIXED | (_V2_FIXED if is_v2 else _V3_FIXED))
        return {
            **_format.read_sizes(settings),
            "mlp_activations": [_format.read_activation(settings), "linear"],
            **_read_attention(settings),
            **_read_rope(settings, is_v2),
            **_read_mixture(settings, is_v2),
        }

    def remarks(self, settings: Settings) -> Iterable[str]:
        if settings.get("aux_loss_alpha"):
            yield "aux_loss_alpha is not applied; load_balance_loss_weight weights the balance loss"

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        return {
            **_format.write_sizes(a),
            **{name: getattr(a, name) for name in _HEAD_SIZES},
            "q_lora_rank": a.q_lora_rank or None,
            "attention_bias": a.attention_bias,
            "hidden_act": _format.write_activation(a),
            **_write_rope(a, positions),
            **_write_mixture(a),
        }

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Folds in what the settings cannot say, and puts rotated pairs side by side."""
        a, module = architecture, name.removeprefix("self_attention/").partition("/")[0]
        if module not in ("query", "wq_a", "wq_b", "wkv_a"):
            return _format.export_final_norm(a, name, x)
        attention = _attention(a)
        # A norm gives the same for its input times g, if its epsilon is times g squared.
        latent_gain = (_THEIR_EPSILON / attention.norm.epsilon) ** 0.5
        if module == "wq_a":
            return x * latent_gain
        first, rotated = np.split(x, [-a.qk_rope_head_dim], -1)
        if not attention.rope.interleaved:
            rotated = np.stack(np.split(rotated, 2, -1), -1).reshape(rotated.shape)
        if module == "wkv_a":
            return np.concatenate([first * latent_gain, rotated], -1)
        score_gain = 1.0 if a.rope_type == "yarn" else _score_gain(a)
        return np.concatenate([first, rotated], -1) * score_gain


def _read_attention(settings: Settings) -> dict[str, Any]:
    heads, query_rank = settings["num_attention_heads"], settings["q_lora_rank"]
    require_one_of("num_key_value_heads", settings.get("num_key_value_heads", heads), [heads])
    require_sizes(settings, *_HEAD_SIZES, *["q_lora_rank"] * (query_rank is not None), most=2**16)
    return {name: settings[name] for name in _HEAD_SIZES} | {
        "attention_type": "mla",
        "sliding_window_size": 0,
        "use_qk_norm": False,
        "attention_bias": _format.read_flag(settings, "attention_bias"),
        "q_lora_rank": query_rank or 0,
        "latent_norm_epsilon": _THEIR_EPSILON,
    }


def _read_rope(settings: Settings, is_v2: bool) -> dict[str, Any]:
    """Plain rotation is read as YaRN by a factor of 1, as only YaRN has rope_interleave."""
    rope = _rope.parameters(settings)
    require_one_of("rope_type", rope["rope_type"], ["default", "yarn"])
    if rope["rope_type"] == "default":
        rope |= {"rope_type": "yarn", "factor": 1, "attention_factor": 1}
    require_sizes(settings, "max_position_embeddings")
    keys = _rope.read_parameters(rope, settings.get("max_position_embeddings", 2048))
    interleaves = settings.get("rope_interleave", True)
    require_one_of("rope_interleave", interleaves, [True] if is_v2 else [True, False, None])
    keys |= {"rope_interleave": bool(interleaves), "mscale": rope.get("mscale_all_dim", 0)}
    # transformers scales the scores at any length, and MaxText's keys only past the original one.
    original = keys["original_max_position_embeddings"]
    if keys["rope_factor"] > 1 and keys["max_position_embeddings"] <= original:
        keys["max_position_embeddings"] = math.ceil(original * keys["rope_factor"])
    return keys


def _write_rope(a: Architecture, positions: int) -> Settings:
    rope = _rope.from_keys(a)
    if a.rope_type != "yarn":
        if rope.scaling:
            raise UserError(
                "a DeepSeek can be exported with YaRN, and with no other rotary scaling"
            )
        return _rope.write_settings(a, positions)
    settings = _rope.write_settings(a, positions)
    if a.rope_factor == rope.magnitude == 1:
        return settings | {"rope_scaling": None}
    scaling = settings["rope_scaling"] | {"type": "yarn"}  # DeepSeek's own code reads "type".
    if _score_gain(a) != 1:
        scaling["mscale_all_dim"] = a.mscale
        if rope.magnitude == 1:  # As the published models say it.
            scaling["mscale"] = a.mscale
            del scaling["attention_factor"]
    return settings | {"rope_scaling": scaling}


def _read_mixture(settings: Settings, is_v2: bool) -> dict[str, Any]:
    for name, most in ("first_k_dense_replace", MAX_LAYERS), ("n_shared_experts", MAX_EXPERTS):
        if settings[name] != 0:
            require_sizes(settings, name, most=most)
    require_between(settings, "routed_scaling_factor", 1e-9, 1e9)
    method = settings.get("topk_method", "greedy" if is_v2 else "noaux_tc")
    if is_v2:
        require_one_of("topk_method", method, ["greedy", "group_limited_greedy"])
    groups = {"n_routing_groups": -1, "topk_routing_group": -1}
    if method != "greedy" and settings["n_group"] is not None:
        require_sizes(settings, "n_group", "topk_group", most=MAX_EXPERTS)
        groups = {
            "n_routing_groups": settings["n_group"],
            "topk_routing_group": settings["topk_group"],
        }
    renormalizes = settings.get("norm_topk_prob") or False
    require_one_of("norm_topk_prob", renormalizes, [False, True])
    counts = "num_experts" if is_v2 else "num_local_experts", "n_routed_experts"
    return groups | {
        **_format.read_experts(settings, *counts),
        "base_moe_mlp_dim": settings["moe_intermediate_size"],
        "first_num_dense_layers": min(
            settings["first_k_dense_replace"], settings["num_hidden_layers"]
        ),
        "shared_experts": settings["n_shared_experts"],
        "routed_score_func": "softmax" if is_v2 else "sigmoid",
        "routed_scaling_factor": settings.get("routed_scaling_factor", 1),
        "routed_bias": not is_v2,
        "renormalize_routing": renormalizes,
    }


def _write_mixture(a: Architecture) -> Settings:
    """Returns the settings of the router, which also decides the class."""
    router = _router(a)
    is_v2, has_groups = (
        router.score == "softmax",
        router.chosen_groups < router.groups < a.num_experts,
    )
    _format.refuse_export(
        a,
        mlp_bias=a.mlp_bias,
        routed_bias=a.routed_bias == is_v2,
        renormalize_routing=is_v2 and router.renormalize,
    )
    settings = {
        "first_k_dense_replace": a.first_num_dense_layers,
        "moe_layer_freq": 1,
        "moe_intermediate_size": a.expert_width,
        "n_routed_experts": a.num_experts,
        "n_shared_experts": a.shared_experts,
        "num_experts_per_tok": a.num_experts_per_tok,
        "n_group": router.groups if has_groups else 1,
        "topk_group": router.chosen_groups if has_groups else 1,
        "norm_topk_prob": router.renormalize,
        "routed_scaling_factor": float(router.scale),
    }
    if not is_v2:
        return settings | _V3_FIXED | {"num_nextn_predict_layers": 0}
    return settings | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "scoring_func": "softmax",
        "topk_method": "group_limited_greedy" if has_groups else "greedy",
    }


FAMILY = Family(decoder, DeepseekFormat(), keys=_KEYS)
