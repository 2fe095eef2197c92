"""Gemma 2: a norm after each layer too, a window on every other layer, and soft caps.

MaxText keeps a windowed block and the global one after it as one layer, so its
base_num_decoder_layers counts pairs, and each name ends with _local or _global.
"""

import dataclasses
from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Group
from maxtext.models.families import _format, _gemma, _rope, _standard, _windows
from maxtext.models.family import Family, Settings

_TRAITS = _standard.Traits(folds_query_scale=True, takes_attention_bias=True, mixes_windows=True)
_SUFFIXES = {_windows.LOCAL: "_local", _windows.GLOBAL: "_global"}


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Gemma 2's layers. MaxText folds the scores' scale into their query kernels."""
    blocks = {kind: _block(a, kind) for kind in _SUFFIXES}
    if a.layer_types:
        return _gemma.decoder(a, _windows.groups([blocks[kind] for kind in a.layer_types]))
    pairs = Group("layers", tuple(blocks.values()), a.layers // 2, is_one_layer=True)
    return _gemma.decoder(a, [pairs])


def _block(a: Architecture, kind: str) -> BlockConfig:
    local_rope = dataclasses.replace(_rope.from_keys(a), max_timescale=_gemma.local_theta(a))
    block = _gemma.block(a, _TRAITS, _SUFFIXES[kind])
    return _windows.blocks_by_type(a, block, rope=local_rope)[kind]


class Gemma2Format(_gemma.SandwichFormat):
    """transformers' Gemma 2."""

    model_type = "gemma2"
    class_name = "Gemma2ForCausalLM"
    period = 2
    tensors = {
        **_gemma.tensors(_gemma.SANDWICH_NORMS, "_local"),
        **_gemma.tensors(_gemma.SANDWICH_NORMS, "_global"),
    }
    defaults: Settings = {
        **_gemma.SandwichFormat.defaults,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        keys = super().read_settings(settings)
        layers = int(settings["num_hidden_layers"])
        pairs = (layers + 1) // 2
        kinds = _windows.read_types(settings, _windows.every(self.period, layers))
        return keys | {
            "base_num_decoder_layers": pairs,
            "attn_logits_soft_cap": _gemma.read_cap(settings, "attn_logit_softcapping"),
            **_rope.read_settings(settings),
            **_windows.read_settings(settings, kinds, _windows.every(self.period, 2 * pairs)),
        }

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a, local_rope_max_timescale=_gemma.local_theta(a) != a.rope_max_timescale
        )
        return super().write_settings(a, positions)


FAMILY = Family(decoder, Gemma2Format(), keys=_gemma.LATER_KEYS)
