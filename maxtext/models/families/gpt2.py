"""GPT-2: learned positions, LayerNorm, a bias on every projection, and an MLP without a gate.

MaxText does not have it. Unlike GPT-3's there, its norms multiply by their scale as it is stored.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.models import params
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig
from maxtext.models.families import _format, _standard
from maxtext.models.family import (
    Family,
    HuggingFaceFormat,
    Settings,
    Stored,
    TensorMap,
    require_between,
    require_sizes,
)
from maxtext.models.layers.mlp import MlpConfig
from maxtext.models.layers.norm import NormConfig

_LAYER = "transformer.h.{layer}."
_FINAL_BIAS = "decoder/decoder_norm/bias"
# GPT-2's own names for the usual settings. transformers takes either, and the usual one wins.
_USUAL_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}
_LIMITS = {**_format.SIZE_LIMITS, "max_position_embeddings": 2**24}
# Settings that we take only at this value.
_FIXED_SETTINGS = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_DROPOUTS = "embd_pdrop", "attn_pdrop", "resid_pdrop"


def decoder(a: Architecture) -> DecoderConfig:
    """Returns GPT-2's layers."""
    if a.trainable_position_size < 1:
        raise UserError(
            "decoder_block=gpt2 learns its positions; set trainable_position_size to the length "
            "of the longest row"
        )
    norm = NormConfig(a.normalization_layer_epsilon, layer_norm=True)
    attention = _standard.attention(a, norm, _standard.Traits(rotary=False))
    mixer = dataclasses.replace(attention, qkv_bias=True, out_bias=True)
    mlp = MlpConfig(a.mlp_width, tuple(a.mlp_activations), bias=True)
    return _standard.repeated(a, BlockConfig(mixer, mlp, norm))


def _norm(ours: str, theirs: str) -> TensorMap:
    return {f"{ours}/scale": f"{theirs}.weight", f"{ours}/bias": f"{theirs}.bias"}


def _projection(ours: str, theirs: str, part: int = 0, parts: int = 1) -> TensorMap:
    return {
        f"{ours}/kernel": Stored(f"{_LAYER}{theirs}.weight", True, part, parts),
        f"{ours}/bias": Stored(f"{_LAYER}{theirs}.bias", part=part, parts=parts),
    }


class Gpt2Format(HuggingFaceFormat):
    """transformers' GPT-2."""

    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    defaults = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "tie_word_embeddings": True,
        **dict.fromkeys(_DROPOUTS, 0.1),
    }
    positions_setting = "n_positions"
    tensors = {
        params.EMBEDDING: "transformer.wte.weight",
        "decoder/position_embedder/embedding": "transformer.wpe.weight",
        params.HEAD: "lm_head.weight",
        **_norm("decoder/decoder_norm", "transformer.ln_f"),
        **_norm("pre_self_attention_layer_norm", _LAYER + "ln_1"),
        **_norm("post_self_attention_layer_norm", _LAYER + "ln_2"),
        **_projection("self_attention/qkv_proj", "attn.c_attn"),
        # Without fused_qkv:
        **_projection("self_attention/query", "attn.c_attn", part=0, parts=3),
        **_projection("self_attention/key", "attn.c_attn", part=1, parts=3),
        **_projection("self_attention/value", "attn.c_attn", part=2, parts=3),
        **_projection("self_attention/out", "attn.c_proj"),
        **_projection("mlp/wi", "mlp.c_fc"),
        **_projection("mlp/wo", "mlp.c_proj"),
    }
    other_prefixes = {"transformer.": [""]}
    skipped = "*.attn.bias", "*.attn.masked_bias"  # The causal mask, and what it hides with.
    fixed_keys = (
        *("decoder_block", "mlp_activations", "fold_query_scale", "normalize_embedding_logits"),
        *("trainable_position_size", "global_parameter_scale"),
    )

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        width, layers, heads, positions = (_size(settings, own) for own in _USUAL_NAMES)
        require_sizes(settings, "vocab_size", most=_LIMITS["vocab_size"])
        require_sizes(settings, "n_inner", most=_LIMITS["intermediate_size"])
        require_between(settings, "layer_norm_epsilon", 1e-30, 1)
        for name in _DROPOUTS:
            require_between(settings, name, 0, 1)
        _format.require_fixed(settings, _FIXED_SETTINGS)
        if width % heads:
            raise ValueError(f"n_head={heads} must divide n_embd={width}")
        activation = _format.read_activation(settings, "activation_function", "gelu_new")
        return _format.CONVENTIONS | {
            "vocab_size": settings["vocab_size"],
            "base_emb_dim": width,
            "base_mlp_dim": settings.get("n_inner", 4 * width),
            "base_num_decoder_layers": layers,
            "base_num_query_heads": heads,
            "base_num_kv_heads": heads,
            "head_dim": width // heads,
            "mlp_activations": [activation],
            "normalization_layer_epsilon": settings.get("layer_norm_epsilon", 1e-5),
            "logits_via_embedding": _format.read_flag(settings, "tie_word_embeddings"),
            "trainable_position_size": positions,
            "fused_qkv": True,
        }

    def remarks(self, settings: Settings) -> Iterator[str]:
        if rates := [f"{name}={settings[name]}" for name in _DROPOUTS if settings.get(name)]:
            yield f"its dropout ({', '.join(rates)}) is not applied; dropout_rate sets that here"

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            base_num_kv_heads=a.kv_heads != a.heads,
            head_dim=a.head_dim * a.heads != a.width,
            use_qk_norm=a.use_qk_norm,
            fold_query_scale=a.fold_query_scale,
            sliding_window_size=a.sliding_window_size,
        )
        activation = _format.write_activation(a, gated=False)
        return {
            "vocab_size": a.vocab_size,
            "n_positions": a.trainable_position_size,
            "n_embd": a.width,
            "n_inner": a.mlp_width,
            "n_layer": a.layers,
            "n_head": a.heads,
            # The same function, under the name that tools expect of a GPT-2.
            "activation_function": "gelu_new" if activation == "gelu_pytorch_tanh" else activation,
            "layer_norm_epsilon": a.normalization_layer_epsilon,
            "tie_word_embeddings": a.logits_via_embedding,
        }

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Undoes a normalised tied head."""
        is_divided = architecture.logits_via_embedding and architecture.normalize_embedding_logits
        if is_divided and name in (params.FINAL_NORM, _FINAL_BIAS):
            return x * architecture.width**-0.5
        return x


def _size(settings: Settings, own_name: str) -> int:
    """Returns a size that has two names."""
    usual = _USUAL_NAMES[own_name]
    name = usual if usual in settings else own_name
    require_sizes(settings, name, most=_LIMITS[usual])
    return settings[name]


FAMILY = Family(decoder, Gpt2Format())
