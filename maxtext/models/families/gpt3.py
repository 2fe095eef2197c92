"""GPT-3: LayerNorm, a bias on every projection, and no rotary embedding."""

import dataclasses

from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, DecoderConfig, Names
from maxtext.models.families import _standard
from maxtext.models.family import Family
from maxtext.models.layers.mlp import MlpConfig
from maxtext.models.layers.norm import NormConfig


def decoder(a: Architecture) -> DecoderConfig:
    """Returns GPT-3's layers. MaxText keeps the MLP's norm inside the MLP."""
    norm = NormConfig(a.normalization_layer_epsilon, layer_norm=True, adds_one=True)
    attention = _standard.attention(a, norm, _standard.Traits(rotary=False))
    block = BlockConfig(
        dataclasses.replace(attention, qkv_bias=True, out_bias=True),
        MlpConfig(a.mlp_width, tuple(a.mlp_activations), bias=True, input_norm=norm),
        norm,
        mixer_names=Names("self_attention", "pre_self_attention_norm"),
        feed_forward_names=Names("mlp", pre_norm=None),
    )
    return _standard.repeated(a, block)


FAMILY = Family(decoder)
