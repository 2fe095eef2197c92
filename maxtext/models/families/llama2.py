"""Llama 2 and 3. The families that are Llama with small changes build on this file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.models import families, params
from maxtext.models.architecture import MAX_LAYERS, Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _rope, _standard
from maxtext.models.family import (
    Family,
    HuggingFaceFormat,
    Settings,
    require_between,
    require_one_of,
    require_sizes,
)
from maxtext.models.layers.attention import AttentionConfig

LAYER = "model.layers.{layer}."
_TENSORS = {
    params.EMBEDDING: "model.embed_tokens.weight",
    params.FINAL_NORM: "model.norm.weight",
    params.HEAD: "lm_head.weight",
    "pre_self_attention_layer_norm/scale": LAYER + "input_layernorm.weight",
    "post_self_attention_layer_norm/scale": LAYER + "post_attention_layernorm.weight",
    "self_attention/query/kernel": LAYER + "self_attn.q_proj.weight",
    "self_attention/key/kernel": LAYER + "self_attn.k_proj.weight",
    "self_attention/value/kernel": LAYER + "self_attn.v_proj.weight",
    "self_attention/out/kernel": LAYER + "self_attn.o_proj.weight",
    "mlp/wi_0/kernel": LAYER + "mlp.gate_proj.weight",
    "mlp/wi_1/kernel": LAYER + "mlp.up_proj.weight",
    "mlp/wo/kernel": LAYER + "mlp.down_proj.weight",
}
# From transformers' names to ours.
_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu", "relu": "relu"}
# The most that each size may be: far above any published model's.
_SIZE_LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**18,
    "intermediate_size": 2**20,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_dim": 2**13,
}
# Settings that we take only at this value.
_FIXED_SETTINGS = {
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "rope_interleaved": False,
    "quantization_config": None,
}
# How transformers computes these models, where MaxText has another way too.
_CONVENTIONS = {
    "fold_query_scale": False,
    "rope_type": "default",
    "rope_min_timescale": 1,
    "normalize_embedding_logits": False,
    "fused_qkv": False,
    "trainable_position_size": -1,
    "global_parameter_scale": 1,
}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Llama's layers. MaxText folds 1 / sqrt(D) into their query kernels."""
    return _standard.repeated(a, _standard.llama_block(a, _standard.Traits(folds_query_scale=True)))


def closest_family(a: Architecture) -> str:
    """Returns the family whose class in transformers computes this variant of Llama.

    Keys such as use_qk_norm act in any of these families, while each of transformers' classes has
    a fixed set of them. So the keys decide the class, and `decoder_block` alone does not.
    """
    if a.use_qk_norm:
        return "qwen3"
    if a.attention_bias:
        return "qwen2"
    return "mistral" if a.sliding_window_size or a.decoder_block == "mistral" else "llama2"


def _require_possible(settings: Settings) -> None:
    """Raises ValueError, which names the setting, for a value that no model can have."""
    for name, most in _SIZE_LIMITS.items():
        require_sizes(settings, name, most=most)
    require_between(settings, "rms_norm_eps", 1e-30, 1)
    require_one_of("tie_word_embeddings", settings.get("tie_word_embeddings", False), [False, True])
    heads = settings["num_attention_heads"]
    if heads % (kv_heads := settings.get("num_key_value_heads", heads)):
        raise ValueError(f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}")


class LlamaFormat(HuggingFaceFormat):
    """transformers' Llama."""

    model_type = "llama"
    class_name = "LlamaForCausalLM"
    tensors: Mapping[str, str] = _TENSORS
    fixed_keys = (*_CONVENTIONS, "decoder_block", "mlp_activations", "rope_interleave")
    fixed_settings: Mapping[str, Any] = _FIXED_SETTINGS

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        _require_possible(settings)
        for name, value in self.fixed_settings.items():
            require_one_of(name, settings.get(name, value), [value])
        activation = settings.get("hidden_act", "silu")
        require_one_of("hidden_act", activation, _ACTIVATIONS)
        heads, window = settings["num_attention_heads"], self.window(settings)
        return _CONVENTIONS | {
            "vocab_size": settings["vocab_size"],
            "base_emb_dim": settings["hidden_size"],
            "base_mlp_dim": settings["intermediate_size"],
            "base_num_decoder_layers": settings["num_hidden_layers"],
            "base_num_query_heads": heads,
            "base_num_kv_heads": settings.get("num_key_value_heads", heads),
            "head_dim": self.head_dim(settings),
            "mlp_activations": [_ACTIVATIONS[activation], "linear"],
            "normalization_layer_epsilon": settings.get("rms_norm_eps", 1e-6),
            "logits_via_embedding": settings.get("tie_word_embeddings", False),
            "use_qk_norm": False,
            "attention_bias": False,
            **_rope.read_settings(settings),
            "attention_type": "local_sliding" if window else "global",
            "sliding_window_size": window,
        }

    def head_dim(self, settings: Settings) -> int:
        """Returns the size of a head that a config.json gives, or implies."""
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        if (size := settings.get("head_dim", width // heads)) % 2 or not size:
            implied = f"hidden_size={width} over num_attention_heads={heads}"
            given = f"head_dim={size}" if "head_dim" in settings else implied
            raise ValueError(f"{given} must be even and above 0, as a head rotates in pairs")
        return size

    def window(self, settings: Settings) -> int:
        """Returns the sliding window that a config.json gives every layer, or 0 for none."""
        return 0

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a, their_names = architecture, {ours: theirs for theirs, ours in _ACTIVATIONS.items()}
        activation, *others = a.mlp_activations
        unsupported = {
            "mlp_activations": activation not in their_names or others != ["linear"],
            "fused_qkv": a.fused_qkv,
            "trainable_position_size": a.trainable_position_size > 0,
            "attention_bias": a.attention_bias and a.use_qk_norm,
        }
        if key := next((key for key, is_set in unsupported.items() if is_set), None):
            raise UserError(
                f"{key}={getattr(a, key)} cannot be exported: no Llama, Mistral or Qwen has that"
            )
        return {
            "vocab_size": a.vocab_size,
            "hidden_size": a.width,
            "intermediate_size": a.mlp_width,
            "num_hidden_layers": a.layers,
            "num_attention_heads": a.heads,
            "num_key_value_heads": a.kv_heads,
            "head_dim": a.head_dim,
            "hidden_act": their_names[activation],
            "rms_norm_eps": a.normalization_layer_epsilon,
            "tie_word_embeddings": a.logits_via_embedding,
        } | _rope.write_settings(a, positions)

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Undoes a folded query scale, neighbouring rotary pairs and a normalised tied head."""
        a = architecture
        attention = families.get(a.decoder_block).decoder(a).groups[0].cycle[0].mixer
        assert isinstance(attention, AttentionConfig) and attention.rope
        query = "self_attention/query/kernel", "self_attention/query/bias"
        key = "self_attention/key/kernel", "self_attention/key/bias"
        query_norm, key_norm = "self_attention/query_norm/scale", "self_attention/key_norm/scale"
        if attention.folded_scale and name in ([query_norm] if attention.qk_norm else query):
            x = x * a.head_dim**0.5
        if attention.rope.interleaved and name in (*query, *key, query_norm, key_norm):
            x = np.concatenate([x[..., ::2], x[..., 1::2]], -1)
        if name == params.FINAL_NORM and a.logits_via_embedding and a.normalize_embedding_logits:
            x = x * a.width**-0.5
        return x


FAMILY = Family(decoder, LlamaFormat(), closest_family)
