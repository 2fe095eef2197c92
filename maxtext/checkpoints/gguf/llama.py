"""Llama, and the architectures that are close to it: Qwen and Granite, with their mixtures."""

import numpy as np

from maxtext.checkpoints.gguf.architecture import NAMES, GgufArchitecture, Metadata, Tensors
from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.layers.rope import LinearScaling, YarnScaling


class Llama(GgufArchitecture):
    """Llama, Mistral and Mixtral."""

    name = "llama"
    names = NAMES | {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.w3": "ffn_up_exps",
        "block_sparse_moe.experts.w2": "ffn_down_exps",
    }
    takes_frequencies = True

    def expert_metadata(self) -> Metadata:
        experts = super().expert_metadata()
        return experts and experts | {"feed_forward_length": self.expert_width}

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """llama.cpp rotates neighbouring elements here, and transformers the halves of a head."""
        if name.startswith(("attn_q.", "attn_k.")):
            halves = x.reshape(-1, 2, self.keys.head_dim // 2, *x.shape[1:])
            x = halves.swapaxes(1, 2).reshape(x.shape)
        return [(name, x)]


class Granite(Llama):
    """Granite."""

    name = "granite"

    def metadata(self) -> Metadata:
        a = self.keys
        return super().metadata() | {
            "attention.scale": float(self.mixers[0].score_scale),
            "embedding_scale": float(a.embedding_multiplier),
            "residual_scale": float(a.residual_multiplier),
            "logit_scale": float(a.logits_scaling),
        }


class GraniteMoe(Granite):
    """Granite's mixtures."""

    name = "granitemoe"
    names = NAMES | {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
    }

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        if name != "ffn_gate_up_exps.weight":
            return super().convert(name, x)
        gate, up = np.split(x, 2, axis=1)
        return [("ffn_gate_exps.weight", gate), ("ffn_up_exps.weight", up)]


class Qwen2(GgufArchitecture):
    """Qwen2 and Qwen2.5."""

    name = "qwen2"


def qwen2(keys: Architecture, decoder: DecoderConfig, positions: int) -> GgufArchitecture:
    """Returns a Qwen2; or, if llama.cpp's lacks its scaling or head size, a Llama with biases."""
    own = Qwen2(keys, decoder, positions)
    scaling = own.mixers[0].rope.scaling
    has_usual_scaling = isinstance(scaling, LinearScaling | None) or (
        scaling == YarnScaling(scaling.factor, scaling.original_length)
    )
    fits = has_usual_scaling and keys.heads * keys.head_dim == keys.width
    return own if fits else Llama(keys, decoder, positions)


class Qwen3(GgufArchitecture):
    """Qwen3."""

    name = "qwen3"

    def metadata(self) -> Metadata:
        self.refuse("has no bias on the output of attention", qkvo_bias=self.keys.qkvo_bias)
        return super().metadata()


class Qwen3Moe(Qwen3):
    """Qwen3's mixtures."""

    name = "qwen3moe"

    def metadata(self) -> Metadata:
        self.refuse("has experts in every layer", mlp_only_layers=self.keys.mlp_only_layers)
        self.refuse(
            "always divides the chosen experts' scores by their sum",
            renormalize_routing=not self.blocks[0].feed_forward.router.renormalize,  # type: ignore[attr-defined]
        )
        return super().metadata()
