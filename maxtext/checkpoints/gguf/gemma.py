"""The three generations of Gemma."""

import dataclasses
import functools

import numpy as np

from maxtext.checkpoints.gguf import rope
from maxtext.checkpoints.gguf.architecture import NAMES, GgufArchitecture, Metadata, Tensors
from maxtext.models.layers.rope import RopeConfig


class Gemma(GgufArchitecture):
    """Gemma 1.

    Attributes:
      needs_tied_head: llama.cpp reads no head of its own.
      scaled_tensor: takes up the difference between our scale of the scores and llama.cpp's.
      layers_of_27b: with so many layers, llama.cpp scales the scores by width / heads.
    """

    name = "gemma"
    activation = "gelu"
    needs_tied_head = True
    scaled_tensor = "attn_q.weight"
    layers_of_27b = 0

    def metadata(self) -> Metadata:
        a = self.keys
        self.refuse("has no bias on the output of attention", attention_bias=a.attention_bias)
        is_untied = self.needs_tied_head and not a.logits_via_embedding
        self.refuse("always ties the head to the embedding", logits_via_embedding=is_untied)
        return super().metadata()

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """llama.cpp's norms add no 1 to their scale, and the scores' scale is not a setting."""
        a = self.keys
        if name.endswith("norm.weight"):
            x = x + 1
        if name == self.scaled_tensor:
            theirs = (a.width // a.heads if a.layers == self.layers_of_27b else a.head_dim) ** -0.5
            x = x * np.float32(self.mixers[0].score_scale / theirs)
        return [(name, x)]


class Gemma2(Gemma):
    """Gemma 2."""

    name = "gemma2"
    names = NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    layers_of_27b = 46

    def metadata(self) -> Metadata:
        a = self.keys
        self.refuse(
            "always has that cap",
            attn_logits_soft_cap=not a.attn_logits_soft_cap,
            final_logits_soft_cap=not a.final_logits_soft_cap,
        )
        return super().metadata() | {
            "attn_logit_softcapping": float(a.attn_logits_soft_cap),
            "final_logit_softcapping": float(a.final_logits_soft_cap),
        }

    def window_metadata(self) -> Metadata:
        return self.periodic_window()


class Gemma3(Gemma):
    """Gemma 3's text model."""

    name = "gemma3"
    names = Gemma2.names
    needs_tied_head = False
    scaled_tensor = "attn_q_norm.weight"
    layers_of_27b = 62

    def metadata(self) -> Metadata:
        cap = float(self.keys.final_logits_soft_cap)
        return super().metadata() | ({"final_logit_softcapping": cap} if cap else {})

    @functools.cached_property
    def rotary(self) -> rope.Rotary:
        """The rotary embedding of the layers without a sliding window."""
        plain = RopeConfig(1, self.keys.rope_max_timescale)
        config = next((mixer.rope for mixer in self.mixers if not mixer.window), plain)
        return rope.convert(config, self.keys.head_dim, self.takes_frequencies)

    def window_metadata(self) -> Metadata:
        if not (local := next((mixer.rope for mixer in self.mixers if mixer.window), None)):
            return {}
        plain = dataclasses.replace(local, scaling=None, magnitude=1.0)
        self.refuse("never scales the layers with a window", scale_local_rope=local != plain)
        self.refuse(
            "would give the layers with a window YaRN's multiplier too",
            rope_attention_factor="rope.scaling.attn_factor" in self.rotary.metadata,
        )
        theta = {"rope.freq_base_swa": float(local.max_timescale)}
        return self.periodic_window() | theta
