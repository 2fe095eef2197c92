"""Gemma 1: Llama's layers under other names, with Gemma's embedding and norms."""

from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig, Group
from maxtext.models.families import _format, _gemma, _rope, _standard
from maxtext.models.family import Family, Settings

_NORMS = {"pre_self_attention_norm": "input_layernorm", "pre_ffw_norm": "post_attention_layernorm"}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Gemma 1's layers. MaxText folds the scores' scale into their query kernels."""
    block = _gemma.block(a, _standard.Traits(folds_query_scale=True, takes_attention_bias=True))
    return _gemma.decoder(a, [Group("layers", (block,), a.layers)])


class Gemma1Format(_gemma.GemmaFormat):
    """transformers' Gemma."""

    model_type = "gemma"
    class_name = "GemmaForCausalLM"
    tensors = _gemma.tensors(_NORMS)
    activation_setting = "hidden_act"
    defaults: Settings = {
        "vocab_size": 256_000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        # The published files say "gelu", but were trained with the tanh form, and get that.
        if settings.get("hidden_act") == "gelu":
            settings = settings | {"hidden_act": "gelu_pytorch_tanh"}
        return super().read_settings(settings) | _rope.read_settings(settings)

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            sliding_window_size=a.sliding_window_size,
            final_logits_soft_cap=a.final_logits_soft_cap,
        )
        settings = super().write_settings(a, positions)
        if settings["hidden_act"] == "gelu":
            settings["hidden_act"] = "gelu_python"  # The exact form, under a name that is believed.
        return settings


FAMILY = Family(decoder, Gemma1Format(), keys=_gemma.KEYS)
