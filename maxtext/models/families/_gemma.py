"""What the three generations of Gemma share.

transformers multiplies the embedding by sqrt(E), and in each norm by 1 + scale. MaxText keeps both
in the weights, and divides a tied head's logits by sqrt(E) again. The keys scale_embedding and
norm_adds_one choose between the two.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.models import params
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group, Names
from maxtext.models.families import _format, _rope, _standard, _windows
from maxtext.models.family import HuggingFaceFormat, Settings, require_between, require_sizes
from maxtext.models.layers.norm import NormConfig

KEYS = "scale_embedding", "norm_adds_one", "final_logits_soft_cap"
# Those of Gemma 2 and 3.
LATER_KEYS = (
    *KEYS,
    "attn_logits_soft_cap",
    "use_post_attn_norm",
    "use_post_ffw_norm",
    "query_pre_attn_scalar",
    "local_rope_max_timescale",
    "layer_types",
)
# transformers' names for the norms of Gemma 2 and 3.
SANDWICH_NORMS = {
    "pre_self_attention_norm": "input_layernorm",
    "post_self_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_CONVENTIONS = {"scale_embedding": True, "norm_adds_one": True}


def block(a: Architecture, traits: _standard.Traits, suffix: str = "") -> BlockConfig:
    """Returns a block whose names all end with the suffix."""
    if a.use_qk_norm and not traits.normalizes_qk:
        raise UserError(f"decoder_block={a.decoder_block} has no use_qk_norm; take gemma3")
    norm = _norm(a)
    attention = dataclasses.replace(
        _standard.attention(a, norm, traits),
        out_bias=a.attention_bias,
        scale=query_scalar(a) ** -0.5,
        soft_cap=a.attn_logits_soft_cap,
    )

    def names(layer: str, norm: str, has_post_norm: bool) -> Names:
        after = f"post_{norm}{suffix}" if has_post_norm else None
        return Names(layer + suffix, f"pre_{norm}{suffix}", after)

    return BlockConfig(
        attention,
        _standard.mlp(a, a.mlp_width),
        norm,
        names("self_attention", "self_attention_norm", a.use_post_attn_norm),
        names("mlp", "ffw_norm", a.use_post_ffw_norm),
    )


def decoder(a: Architecture, groups: Sequence[Group]) -> DecoderConfig:
    """Returns the decoder of these groups."""
    if a.final_logits_soft_cap and not (a.logits_via_embedding or a.scale_embedding):
        raise UserError(
            f"final_logits_soft_cap={a.final_logits_soft_cap} with logits_via_embedding=False: "
            "MaxText caps only a tied head; tie it, or set final_logits_soft_cap=0"
        )
    return DecoderConfig(
        tuple(groups),
        _norm(a),
        embedding_multiplier=a.width**0.5 if a.scale_embedding else 1.0,
        logit_cap=a.final_logits_soft_cap,
    )


def local_theta(a: Architecture) -> float:
    """Returns the longest rotary timescale of the layers with a window."""
    return a.local_rope_max_timescale if a.local_rope_max_timescale > 0 else a.rope_max_timescale


def query_scalar(a: Architecture) -> int:
    """Returns the number by whose square root the scores are divided."""
    if a.query_pre_attn_scalar == -1:
        return max(1, a.base_emb_dim // a.base_num_query_heads)
    return a.query_pre_attn_scalar or a.head_dim


def _norm(a: Architecture) -> NormConfig:
    return NormConfig(a.normalization_layer_epsilon, adds_one=a.norm_adds_one)


def tensors(norms: dict[str, str], suffix: str = "") -> dict[str, str]:
    """Returns the tensors of a model whose blocks have these norms, and this suffix."""
    return {
        **_format.OUTER_TENSORS,
        **_format.attention_tensors(f"self_attention{suffix}", biases=True),
        **_format.mlp_tensors(f"mlp{suffix}"),
        **{f"{ours}{suffix}/scale": f"{_format.LAYER}{x}.weight" for ours, x in norms.items()},
    }


class GemmaFormat(HuggingFaceFormat):
    """What transformers' Gemma models share, but for their rotary settings."""

    fixed_keys: Sequence[str] = (*_format.FIXED_KEYS, *_CONVENTIONS)
    activation_setting = "hidden_activation"

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        sizes = _format.read_sizes(settings)
        fixed = {"attention_dropout": 0, "use_bidirectional_attention": False}
        _format.require_fixed(settings, fixed)
        activation = _format.read_activation(settings, self.activation_setting, "gelu_pytorch_tanh")
        return sizes | {
            **_CONVENTIONS,
            "head_dim": _format.head_dim(settings),
            "mlp_activations": [activation, "linear"],
            "attention_bias": _format.read_flag(settings, "attention_bias"),
        }

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a, activation = architecture, _format.write_activation(architecture)
        return _format.write_sizes(a) | {
            "head_dim": a.head_dim,
            "attention_bias": a.attention_bias,
            # Versions of transformers differ in which of the two they read.
            "hidden_act": activation,
            "hidden_activation": activation,
            **_rope.write_settings(a, positions),
        }

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Undoes the scales and offsets that MaxText, unlike transformers, folds into weights."""
        a = architecture
        if name == params.EMBEDDING:
            return x if a.scale_embedding else x * a.width**-0.5
        layer, _, inside = name.partition("/")
        # The order matters: a scale that is folded into a norm multiplies 1 + w.
        is_norm = name.endswith("/scale")
        factors = x + 1 if is_norm and a.norm_adds_one else x
        changed = factors
        if name == params.FINAL_NORM and a.logits_via_embedding:
            # The head is the exported table, and transformers does not divide its logits.
            if power := 0.5 * ((not a.scale_embedding) - a.normalize_embedding_logits):
                changed = factors * a.width**power
        elif layer.startswith("self_attention"):
            changed = _format.export_attention(_format.first_attention(a), inside, factors)
        if is_norm and a.norm_adds_one and changed is factors:
            return x  # Exactly.
        return changed - 1 if is_norm else changed


class SandwichFormat(GemmaFormat):
    """What Gemma 2 and 3 add: a norm after each layer, windows, a scale of the scores and caps."""

    period: int  # As MaxText has it, the last of so many layers is global.
    nullable = "sliding_window", "attn_logit_softcapping", "final_logit_softcapping"
    defaults: Settings = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    }

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        require_sizes(settings, "query_pre_attn_scalar")
        return super().read_settings(settings) | {
            "use_post_attn_norm": True,
            "use_post_ffw_norm": True,
            "query_pre_attn_scalar": int(settings["query_pre_attn_scalar"]),
            "final_logits_soft_cap": read_cap(settings, "final_logit_softcapping"),
        }

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            use_post_attn_norm=not a.use_post_attn_norm,
            use_post_ffw_norm=not a.use_post_ffw_norm,
        )
        if a.width % a.heads:
            raise UserError(
                f"base_emb_dim={a.base_emb_dim} cannot be exported: transformers wants Gemma's to "
                f"be a multiple of base_num_query_heads={a.base_num_query_heads}"
            )
        return super().write_settings(a, positions) | {
            "query_pre_attn_scalar": query_scalar(a),
            "attn_logit_softcapping": a.attn_logits_soft_cap or None,
            "final_logit_softcapping": a.final_logits_soft_cap or None,
            **_windows.write_settings(a, self.period, positions),
        }


def read_cap(settings: Settings, name: str) -> float:
    """Returns a soft cap, or 0 for none."""
    if settings.get(name) is None:
        return 0.0
    require_between(settings, name, 1e-6, 1e9)
    return settings[name]
