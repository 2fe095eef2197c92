"""DeepSeek-V2 and V3, with their latent attention."""

import functools
import math
from typing import Any

import gguf
import numpy as np

from maxtext.checkpoints.gguf import rope
from maxtext.checkpoints.gguf.architecture import NAMES, GgufArchitecture, Metadata, Tensors

_LATENT_EPSILON = 1e-6  # In transformers. llama.cpp has that of the other norms.
_SCORES = {
    "softmax": gguf.ExpertGatingFuncType.SOFTMAX,
    "sigmoid": gguf.ExpertGatingFuncType.SIGMOID,
}


class Deepseek(GgufArchitecture):
    """llama.cpp has one architecture for both versions."""

    name = "deepseek2"
    names = NAMES | {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    }

    @functools.cached_property
    def rotary(self) -> rope.Rotary:
        """The rotary embedding, which covers only a part of each head.

        Given a weight for the logarithm in YaRN's gain, llama.cpp puts that gain on the scores and
        not on the rotation. It divides the stored weight by 0.1.
        """
        config = self.mixers[0].rope
        metadata = rope.convert(config, self.keys.qk_rope_head_dim, self.takes_frequencies).metadata
        metadata["rope.scaling.attn_factor"] = float(config.magnitude)
        if "rope.scaling.factor" in metadata:
            metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * (self.keys.mscale or 1)
        return rope.Rotary(metadata)

    def attention_metadata(self) -> Metadata:
        """llama.cpp caches the latent, as one head that all queries share."""
        a = self.keys
        self.refuse("has no biases in attention", attention_bias=a.attention_bias)
        is_taken_for_lite = a.layers in (26, 27) or (a.layers, a.vocab_size) == (48, 128256)
        self.refuse(
            f"has no latent of the queries in a model of {a.layers} layers",
            q_lora_rank=a.q_lora_rank and is_taken_for_lite,
        )
        return super().attention_metadata() | {
            "attention.head_count_kv": 1,
            "attention.key_length": a.kv_lora_rank + a.qk_rope_head_dim,
            "attention.value_length": a.kv_lora_rank,
            "attention.key_length_mla": a.qk_nope_head_dim + a.qk_rope_head_dim,
            "attention.value_length_mla": a.v_head_dim,
            "attention.q_lora_rank": a.q_lora_rank,
            "attention.kv_lora_rank": a.kv_lora_rank,
        }

    def expert_metadata(self) -> Metadata:
        a = self.keys
        metadata = super().expert_metadata() | {
            "leading_dense_block_count": a.first_num_dense_layers,
            "expert_feed_forward_length": a.expert_width,
            "expert_shared_count": a.shared_experts,
        }
        if a.first_num_dense_layers == a.layers:
            return metadata
        self.refuse("always has a shared expert", shared_experts=not a.shared_experts)
        mixture: Any = self.blocks[-1].feed_forward
        router = mixture.routed.router
        if router.chosen_groups < router.groups < a.num_experts:
            self.refuse(
                "scores a group by its two best experts, as V3 does, and V2 by one",
                n_routing_groups=router.group_leaders != 2,
            )
            metadata["expert_group_count"] = router.groups
            metadata["expert_group_used_count"] = router.chosen_groups
        return metadata | {
            "expert_gating_func": int(_SCORES[router.score]),
            "expert_weights_norm": router.renormalize,
            "expert_weights_scale": float(router.scale),
        }

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """Folds in what the settings cannot say, and parts the keys' matrix from the values'."""
        a = self.keys
        # A norm gives the same for its input times g, if its epsilon is times g squared.
        latent_gain = np.float32(math.sqrt(a.normalization_layer_epsilon / _LATENT_EPSILON))
        if name == "attn_q_a.weight":
            x = x * latent_gain
        elif name == "attn_kv_a_mqa.weight":
            x = np.concatenate([x[: a.kv_lora_rank] * latent_gain, x[a.kv_lora_rank :]])
        elif name in ("attn_q.weight", "attn_q_b.weight"):
            x = x * np.float32(self._missing_score_gain())
        elif name == "attn_kv_b.weight":
            keys, values = np.split(x.reshape(a.heads, -1, x.shape[1]), [a.qk_nope_head_dim], 1)
            return [("attn_k_b.weight", keys.swapaxes(1, 2)), ("attn_v_b.weight", values)]
        return [(name, x)]

    def _missing_score_gain(self) -> float:
        """Returns transformers' scale of the scores over llama.cpp's: 1 in the published models."""
        a, settings = self.keys, self.rotary.metadata
        if a.rope_type != "yarn":  # Any gain is in transformers' weights already.
            return 1.0
        gain = self.mixers[0].scale * math.sqrt(a.qk_nope_head_dim + a.qk_rope_head_dim)
        weight = settings.get("rope.scaling.yarn_log_multiplier", 0)
        root = settings["rope.scaling.attn_factor"] * (1 + weight * math.log(a.rope_factor))
        return gain / root**2
