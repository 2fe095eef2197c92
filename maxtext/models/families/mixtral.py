"""Mixtral: Mistral's attention, and a mixture of experts in place of the MLP."""

import dataclasses

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig, Names
from maxtext.models.families import _standard
from maxtext.models.family import Family


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Mixtral's layers. MaxText takes its experts' width from base_mlp_dim."""
    block = dataclasses.replace(
        _standard.llama_block(a, _standard.Traits(folds_query_scale=True)),
        feed_forward=_standard.mixture(a, a.mlp_width),
        feed_forward_names=Names("MoeBlock_0", "post_self_attention_layer_norm"),
    )
    return _standard.repeated(a, block)


FAMILY = Family(decoder, keys=(*_standard.MIXTURE_KEYS, "base_moe_mlp_dim"))
