"""Llama 2 and 3: their layers, and their conversion to and from Hugging Face's format.

The families that are Llama with small changes build on this file. Training needs only `decoder`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _format, _rope, _standard
from maxtext.models.family import Family, HuggingFaceFormat, Settings, TensorMap

LAYER = _format.LAYER
# Settings of config.json that are supported only at these values.
_FIXED_SETTINGS = {"mlp_bias": False, "attention_dropout": 0, "rope_interleaved": False}
KEYS = "layer_types", "qkvo_bias"


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Llama's layers. As in MaxText, the query kernels include the scale 1 / sqrt(D)."""
    return _standard.repeated(a, _standard.llama_block(a, _standard.Traits(folds_query_scale=True)))


def closest_family(a: Architecture) -> str:
    """Returns the family whose class in transformers can hold this variant of Llama, for export.

    Here, keys such as use_qk_norm work in any of these families, while each class in transformers
    has a fixed set of such features. So the keys decide the class, not `decoder_block` alone.
    """
    if a.use_qk_norm:
        return "qwen3"
    if a.attention_bias:
        return "qwen2"
    return "mistral" if a.sliding_window_size or a.decoder_block == "mistral" else "llama2"


class LlamaFormat(HuggingFaceFormat):
    """The settings and tensor names of transformers' `LlamaForCausalLM`."""

    model_type = "llama"
    class_name = "LlamaForCausalLM"
    tensors: TensorMap = {
        **_format.OUTER_TENSORS,
        **_format.NORM_TENSORS,
        **_format.attention_tensors(biases=True),
        **_format.mlp_tensors(),
    }
    fixed_keys: Sequence[str] = _format.FIXED_KEYS
    fixed_settings: Mapping[str, Any] = _FIXED_SETTINGS
    default_theta: float = 10_000
    has_attention_bias = True  # Whether transformers' class reads that setting.

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        sizes = _format.read_sizes(settings)
        _format.require_fixed(settings, self.fixed_settings)
        window, has_bias = self.window(settings), _format.read_flag(settings, "attention_bias")
        return sizes | {
            "head_dim": _format.head_dim(settings),
            "mlp_activations": [_format.read_activation(settings), "linear"],
            "use_qk_norm": False,
            "attention_bias": False,
            "qkvo_bias": has_bias and self.has_attention_bias,
            **_rope.read_settings(settings, self.default_theta),
            "attention_type": "local_sliding" if window else "global",
            "sliding_window_size": window,
        }

    def window(self, settings: Settings) -> int:
        """Returns the sliding window that a config.json gives every layer, or 0 for none."""
        return 0

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            attention_bias=a.attention_bias and a.use_qk_norm,
            qkvo_bias=a.qkvo_bias and not self.has_attention_bias,
        )
        own: Settings = {"head_dim": a.head_dim, "hidden_act": _format.write_activation(a)}
        if a.qkvo_bias:
            own["attention_bias"] = True
        return _format.write_sizes(a) | own | _rope.write_settings(a, positions)

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Converts a weight from MaxText's conventions to those of transformers.

        MaxText may fold the scale into the query kernel, rotate neighbouring pairs in RoPE, and
        divide the logits of a tied head by sqrt(E).
        """
        a, (layer, _, inside) = architecture, name.partition("/")
        if layer != "self_attention":
            return _format.export_final_norm(a, name, x)
        return _format.export_attention(_format.first_attention(a), inside, x)


FAMILY = Family(decoder, LlamaFormat(), closest_family, keys=KEYS)
