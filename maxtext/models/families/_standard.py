"""The layers that the architecture keys describe, for families to put together."""

import dataclasses

from maxtext.errors import UserError, refuse
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group
from maxtext.models.families import _rope, _windows
from maxtext.models.layers.attention import AttentionConfig
from maxtext.models.layers.experts import ExpertsConfig
from maxtext.models.layers.mixture import MixtureConfig
from maxtext.models.layers.mlp import MlpConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.layers.router import RouterConfig

# The keys that `mixture` reads.
MIXTURE_KEYS = (
    "num_experts",
    "num_experts_per_tok",
    "renormalize_routing",
    "routed_bias",
    "mlp_bias",
)


@dataclasses.dataclass(frozen=True)
class Traits:
    """The properties of a family's attention that no architecture key sets."""

    rotary: bool = True
    folds_query_scale: bool = False  # The default of fold_query_scale.
    takes_attention_bias: bool = False
    normalizes_qk: bool = False  # Whatever use_qk_norm says.
    mixes_windows: bool = False  # Even without layer_types, only some layers have the window.


def attention(a: Architecture, norm: NormConfig, traits: Traits) -> AttentionConfig:
    """Returns the attention layer that the keys describe. Raises UserError if they conflict."""
    refuse(a.conflicts())
    if not (traits.mixes_windows or a.layer_types):
        refuse(a.window_conflicts())
    if a.attention_type == "mla":
        raise UserError(f"attention_type=mla is for decoder_block=deepseek, not {a.decoder_block}")
    folded = traits.folds_query_scale if a.fold_query_scale is None else a.fold_query_scale
    if a.attention_bias and not traits.takes_attention_bias:
        raise UserError(
            f"attention_bias is for decoder_block=qwen2, Gemma and gpt_oss, not {a.decoder_block}; "
            "remove it. Llama, Qwen3 and Granite take qkvo_bias"
        )
    if traits.rotary and a.head_dim % 2:
        raise UserError(f"head_dim={a.head_dim} must be even, as its elements rotate in pairs")
    return AttentionConfig(
        a.heads,
        a.kv_heads,
        a.head_dim,
        rope=_rope.from_keys(a) if traits.rotary else None,
        window=a.sliding_window_size,
        fused_qkv=a.fused_qkv,
        qk_norm=norm if a.use_qk_norm or traits.normalizes_qk else None,
        qkv_bias=a.attention_bias or a.qkvo_bias,
        out_bias=a.qkvo_bias,
        folded_scale=folded,
    )


def mlp(a: Architecture, hidden_width: int) -> MlpConfig:
    """Returns an MLP of this width, with the activations that the keys give and no biases."""
    return MlpConfig(hidden_width, tuple(a.mlp_activations))


def mixture(a: Architecture, expert_width: int) -> MixtureConfig:
    """Returns experts of this width, and a router that takes the softmax of its logits."""
    if len(a.mlp_activations) != 2:
        raise UserError(
            f"mlp_activations={a.mlp_activations}: an expert is a gated MLP, so it needs two, such "
            "as [silu,linear]"
        )
    experts = ExpertsConfig(a.num_experts, expert_width, tuple(a.mlp_activations), a.mlp_bias)
    router = RouterConfig(
        a.num_experts_per_tok,
        renormalize=renormalizes(a),
        bias="logits" if a.routed_bias else "",
    )
    return MixtureConfig(experts, router)


def require_expert_width(a: Architecture) -> None:
    """Raises UserError unless the experts have a width of their own."""
    if a.base_moe_mlp_dim < 1:
        raise UserError(
            f"decoder_block={a.decoder_block} needs base_moe_mlp_dim, the width of an expert"
        )


def mlp_as_expert_width(a: Architecture) -> int:
    """Returns the experts' width in a family for which MaxText takes it from base_mlp_dim."""
    if a.base_moe_mlp_dim not in (-1, a.base_mlp_dim):
        raise UserError(
            f"base_moe_mlp_dim={a.base_moe_mlp_dim} differs from base_mlp_dim={a.base_mlp_dim}, "
            f"which is the experts' width in decoder_block={a.decoder_block}; give both one value"
        )
    return a.mlp_width


def renormalizes(a: Architecture) -> bool:
    """Returns whether `mixture` divides the chosen experts' scores by their sum."""
    return a.norm_topk_prob or a.renormalize_routing is not False


def llama_block(a: Architecture, traits: Traits, output_dropout: bool = True) -> BlockConfig:
    """Returns a block of attention and an MLP, each after an RMSNorm."""
    norm = NormConfig(a.normalization_layer_epsilon)
    layers = attention(a, norm, traits), mlp(a, a.mlp_width)
    return BlockConfig(*layers, norm, output_dropout=output_dropout)


def repeated(a: Architecture, block: BlockConfig) -> DecoderConfig:
    """Returns a decoder whose layers are all this block, and whose final norm is like its own.

    With layer_types, only some of them keep its window.
    """
    if a.layer_types:
        by_type = _windows.blocks_by_type(a, block)
        return DecoderConfig(_windows.groups([by_type[kind] for kind in a.layer_types]), block.norm)
    return DecoderConfig((Group("layers", (block,), a.layers),), block.norm)
