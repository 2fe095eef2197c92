"""DeepSeek-V2 and V3, and Kimi K2: latent attention, some dense layers, and then mixtures."""

import dataclasses
from collections.abc import Iterator

from maxtext.errors import refuse
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group, Names
from maxtext.models.families import _rope, _standard
from maxtext.models.family import Family
from maxtext.models.layers.latent_attention import LatentAttentionConfig
from maxtext.models.layers.mixture import SharedMixtureConfig
from maxtext.models.layers.mlp import MlpConfig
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


def decoder(a: Architecture) -> DecoderConfig:
    """Returns DeepSeek's layers."""
    refuse(a.conflicts())
    refuse(_conflicts(a))
    norm, mlp = NormConfig(a.normalization_layer_epsilon), _mlp(a, a.mlp_width)
    dense = BlockConfig(_attention(a), mlp, norm)
    routed = dataclasses.replace(_standard.mixture(a, a.expert_width), router=_router(a))
    shared = _mlp(a, a.shared_experts * a.expert_width) if a.shared_experts else None
    sparse = dataclasses.replace(
        dense,
        feed_forward=SharedMixtureConfig(routed, shared),
        feed_forward_names=Names("DeepSeekMoeBlock_0", dense.feed_forward_names.pre_norm),
    )
    groups = (
        Group("dense_layers", (dense,), a.first_num_dense_layers),
        Group("moe_layers", (sparse,), a.layers - a.first_num_dense_layers),
    )
    return DecoderConfig(tuple(group for group in groups if group.repeats), norm)


def _mlp(a: Architecture, hidden_width: int) -> MlpConfig:
    return MlpConfig(hidden_width, tuple(a.mlp_activations))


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
    for key in "fused_qkv", "use_qk_norm", "fold_query_scale":
        if getattr(a, key):
            yield f"{key}=True would not act in latent attention; remove it"
    if a.qk_rope_head_dim % 2:
        yield f"qk_rope_head_dim={a.qk_rope_head_dim} must be even, as its elements rotate in pairs"
    if a.v_head_dim > (key_size := a.qk_nope_head_dim + a.qk_rope_head_dim):
        yield (
            f"v_head_dim={a.v_head_dim} is more than qk_nope_head_dim + qk_rope_head_dim, "
            f"{key_size}; a value can be no wider than a key"
        )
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


FAMILY = Family(decoder, keys=_KEYS)
