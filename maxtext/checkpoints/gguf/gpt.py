"""GPT-2 and gpt-oss."""

import functools
from collections.abc import Mapping

import numpy as np

from maxtext.checkpoints.gguf import rope
from maxtext.checkpoints.gguf.architecture import NAMES, GgufArchitecture, Metadata, Tensors


class Gpt2(GgufArchitecture):
    """GPT-2."""

    name = "gpt2"
    names: Mapping[str, str] = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }
    activation = "gelu"

    @functools.cached_property
    def rotary(self) -> rope.Rotary:
        """An empty rotary embedding, as GPT-2 learns its positions."""
        return rope.Rotary({})

    def attention_metadata(self) -> Metadata:
        return {"attention.layer_norm_epsilon": float(self.keys.normalization_layer_epsilon)}

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """transformers stores the matrices of these blocks with their inputs first."""
        return [(name, x.T if name.startswith(("attn_", "ffn_")) else x)]


class GptOss(GgufArchitecture):
    """gpt-oss."""

    name = "gpt-oss"
    names = NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }
    activation = "sigmoid"

    def metadata(self) -> Metadata:
        a = self.keys
        self.refuse("always has 7", mlp_activations_limit=a.mlp_activations_limit != 7)
        self.refuse("always has 1.702", swiglu_alpha=a.swiglu_alpha != 1.702)
        self.refuse("always has those biases", attention_bias=not a.attention_bias)
        return super().metadata()

    def window_metadata(self) -> Metadata:
        return self.periodic_window()

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """Puts the experts' outputs first, and parts the gate from the other projection."""
        if name.endswith("_exps.weight"):
            x = x.swapaxes(1, 2)
        if "gate_up" in name:
            gate, up = (name.replace("gate_up", part) for part in ("gate", "up"))
            return [(gate, x[:, ::2]), (up, x[:, 1::2])]
        if name == "token_embd.weight" and self.keys.logits_via_embedding:
            return [(name, x), ("output.weight", x)]  # llama.cpp cannot tie this head.
        return [(name, x)]
