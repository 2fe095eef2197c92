"""Qwen3-Next: three gated delta nets to one layer of gated attention, each before a mixture."""

from typing import Any

from maxtext.models.architecture import MAX_LAYERS, Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _format, _hybrid, _standard, qwen3_moe
from maxtext.models.family import Family, Settings, require_sizes


def decoder(a: Architecture) -> DecoderConfig:
    """Returns the layers. Those in mlp_only_layers have an MLP of base_mlp_dim."""
    dense, sparse = _standard.mlp(a, a.mlp_width), _hybrid.mixture(a)
    dense_layers = qwen3_moe.dense_layers(a)
    feed_forwards = [dense if layer in dense_layers else sparse for layer in range(a.layers)]
    return _hybrid.decoder(a, feed_forwards, split_projections=False)


class Qwen3NextFormat(_hybrid.HybridMixtureFormat):
    """transformers' Qwen3-Next."""

    model_type = "qwen3_next"
    class_name = "Qwen3NextForCausalLM"
    defaults: Settings = {
        **_hybrid.HybridMixtureFormat.defaults,
        "vocab_size": 151_936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }
    tensors = _hybrid.tensors("in_proj_qkvz", "in_proj_ba")

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        if settings.get("num_experts") == 0:  # No layer has a mixture.
            require_sizes(settings, "num_hidden_layers", most=MAX_LAYERS)
            every_layer = list(range(int(settings["num_hidden_layers"])))
            unused = {"num_experts": 1, "num_experts_per_tok": 1}
            settings = settings | unused | {"mlp_only_layers": every_layer}
        return super().read_settings(settings) | {
            "renormalize_routing": _format.read_flag(settings, "norm_topk_prob", default=True),
            "mlp_only_layers": qwen3_moe.read_dense_layers(settings),
        }

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        return super().write_settings(architecture, positions) | {
            "norm_topk_prob": _standard.renormalizes(architecture),
            "decoder_sparse_step": 1,
            "mlp_only_layers": sorted(set(architecture.mlp_only_layers)),
        }


_KEYS = *_hybrid.KEYS, *_hybrid.MIXTURE_KEYS, "mlp_only_layers"
FAMILY = Family(decoder, Qwen3NextFormat(), keys=_KEYS)
