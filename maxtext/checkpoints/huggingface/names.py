"""Where each of our weights lies among transformers' tensors."""

import math
import re
from typing import NamedTuple

_ENDS = {
    "token_embedder/embedding": "model.embed_tokens.weight",
    "decoder/decoder_norm/scale": "model.norm.weight",
    "decoder/logits_dense/kernel": "lm_head.weight",
}
_MODULES = {
    "pre_self_attention_layer_norm": "input_layernorm",
    "post_self_attention_layer_norm": "post_attention_layernorm",
    "self_attention/query": "self_attn.q_proj",
    "self_attention/key": "self_attn.k_proj",
    "self_attention/value": "self_attn.v_proj",
    "self_attention/out": "self_attn.o_proj",
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
    "mlp/wi_0": "mlp.gate_proj",
    "mlp/wi_1": "mlp.up_proj",
    "mlp/wo": "mlp.down_proj",
}


class Tensor(NamedTuple):
    """Their matrices are [outputs, inputs], each flattened; our kernels have the inputs first."""

    name: str
    groups: list[list[int]]  # Our axes that make each of its own.

    def shape(self, ours: tuple[int, ...]) -> list[int]:
        return [math.prod(ours[axis] for axis in group) for group in self.groups]

    @property
    def order(self) -> list[int]:
        return [axis for group in self.groups for axis in group]


def tensor(path: str, layer: int, rank: int) -> Tensor:
    """`rank` is that of one layer's weight."""
    module, _, leaf = re.sub(r"^decoder/layers(_\d+)?/", "", path).rpartition("/")
    suffix, axes = "bias" if leaf == "bias" else "weight", list(range(rank))
    name = _ENDS.get(path) or f"model.layers.{layer}.{_MODULES[module]}.{suffix}"
    if leaf != "kernel":
        return Tensor(name, [[0], [1]] if leaf == "embedding" else [axes])
    inputs = 2 if module.endswith("/out") else 1
    return Tensor(name, [axes[inputs:], axes[:inputs]])
