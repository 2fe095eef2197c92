"""Qwen3-Next and Qwen3.5. llama.cpp names their delta nets as state-space layers (ssm)."""

import functools
from typing import Any

import numpy as np

from maxtext.checkpoints.gguf import rope
from maxtext.checkpoints.gguf.architecture import (
    NAMES,
    GgufArchitecture,
    Metadata,
    Tensors,
    periods_of,
)
from maxtext.models.layers.delta_net import DeltaNetConfig


class Hybrid(GgufArchitecture):
    """The base class of the architectures that mix delta nets with attention."""

    names = NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }

    def metadata(self) -> Metadata:
        a = self.keys
        intervals = periods_of([isinstance(mixer, DeltaNetConfig) for mixer in self.mixers])
        self.refuse(
            "needs delta nets, and then one layer of attention, in a repeating pattern",
            layer_types=a.layer_types and not intervals,
            inhomogeneous_layer_cycle_interval=not intervals,
        )
        self.refuse("has no biases in attention", qkvo_bias=a.qkvo_bias)
        self.refuse(
            "needs the keys and values of a delta net to have one size",
            gdn_value_head_dim=a.gdn_value_head_dim != a.gdn_key_head_dim,
        )
        return super().metadata() | {
            "full_attention_interval": intervals[0],
            "ssm.conv_kernel": a.gdn_conv_kernel_dim,
            "ssm.state_size": a.gdn_key_head_dim,
            "ssm.group_count": a.gdn_num_key_heads,
            "ssm.time_step_rank": a.gdn_num_value_heads,
            "ssm.inner_size": a.gdn_num_value_heads * a.gdn_value_head_dim,
        }

    def expert_metadata(self) -> Metadata:
        self.refuse("has experts in every layer", mlp_only_layers=self.keys.mlp_only_layers)
        if not (experts := super().expert_metadata()):
            return {}
        mixture: Any = self.blocks[0].feed_forward
        self.refuse(
            "always divides the chosen experts' scores by their sum",
            renormalize_routing=not mixture.routed.router.renormalize,
        )
        return experts | {"expert_shared_feed_forward_length": mixture.shared.hidden_width}

    @functools.cached_property
    def rotary(self) -> rope.Rotary:
        config = next(own.rope for own in self.mixers if not isinstance(own, DeltaNetConfig))
        return rope.convert(config, config.rotated(self.keys.head_dim), self.takes_frequencies)

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            return [(name, x + 1)]
        if name == "ssm_a":
            return [(name, -np.exp(x))]
        if name == "ssm_conv1d.weight":
            return [(name, x[:, 0])]
        return [(name, x[0] if name == "ffn_gate_inp_shexp.weight" else x)]


class Qwen3Next(Hybrid):
    """Qwen3-Next."""

    name = "qwen3next"

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """Sorts each key head's run of outputs into all queries, keys and values; and the gates."""
        if name != "ssm_in.weight":
            return super().convert(name, x)
        a, width = self.keys, x.shape[1]
        values = a.gdn_num_value_heads // a.gdn_num_key_heads * a.gdn_value_head_dim
        cuts = np.cumsum([a.gdn_key_head_dim, a.gdn_key_head_dim, values])
        parts = np.split(x.reshape(a.gdn_num_key_heads, -1, width), cuts, axis=1)
        *convolved, gates = (part.reshape(-1, width) for part in parts)
        return [("attn_qkv.weight", np.concatenate(convolved)), ("attn_gate.weight", gates)]


class Qwen35(Hybrid):
    """The dense Qwen3.5."""

    name = "qwen35"

    def attention_metadata(self) -> Metadata:
        """Text has one position, so any split of the pairs among an image's three will do."""
        pairs = self.rotary.metadata["rope.dimension_count"] // 2
        sections = [(pairs + 2 - axis) // 3 for axis in range(3)]
        return super().attention_metadata() | {"rope.dimension_sections": [*sections, 0]}

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """Here value head h takes key head h % K, so the value heads are put in that order."""
        a = self.keys
        if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
            others, values = np.split(x, [2 * a.gdn_num_key_heads * a.gdn_key_head_dim])
            x = np.concatenate([others, self._interleaved(values)])
        elif name == "ssm_out.weight":
            x = self._interleaved(x.T).T
        elif name.startswith(("attn_gate.", "ssm_a", "ssm_beta.", "ssm_dt.")):  # And ssm_alpha.
            x = self._interleaved(x)
        return super().convert(name, x)

    def _interleaved(self, x: np.ndarray) -> np.ndarray:
        key_heads = self.keys.gdn_num_key_heads
        by_head = x.reshape(key_heads, self.keys.gdn_num_value_heads // key_heads, -1)
        return by_head.swapaxes(0, 1).reshape(x.shape)


class Qwen35Moe(Qwen35):
    """Qwen3.5's mixtures."""

    name = "qwen35moe"
    names = Hybrid.names | {"mlp.experts.down_proj": "ffn_down_exps.weight"}
