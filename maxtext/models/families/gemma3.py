"""Gemma 3's text model: five windowed layers to a global one, and a norm on each query and key.

The windowed layers have a rotary theta of their own, and their wavelengths are not stretched.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig, Group
from maxtext.models.families import _format, _gemma, _rope, _standard, _windows
from maxtext.models.families._windows import GLOBAL, LOCAL
from maxtext.models.family import Family, Settings, require_between, require_one_of, require_sizes

_PERIOD = 6
_TRAITS = _standard.Traits(takes_attention_bias=True, normalizes_qk=True, mixes_windows=True)
_WITH_IMAGES = "gemma3"  # The model_type of a folder that also has a vision tower.


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Gemma 3's layers. MaxText does not stack those after the last whole cycle."""
    rope = dataclasses.replace(_rope.from_keys(a), max_timescale=_gemma.local_theta(a))
    if not _scales_local_rope(a):
        rope = dataclasses.replace(rope, scaling=None, magnitude=1.0)
    by_type = _windows.blocks_by_type(a, _gemma.block(a, _TRAITS), rope=rope)
    if a.layer_types:
        return _gemma.decoder(a, _windows.groups([by_type[kind] for kind in a.layer_types]))
    cycle = tuple(by_type[kind] for kind in _windows.every(_PERIOD, _PERIOD))
    repeats, left = divmod(a.layers, _PERIOD)
    groups = (
        Group("layers", cycle, repeats),
        Group("layers_remainder", cycle[:left], 1, unscanned_name="layers", is_stacked=False),
    )
    return _gemma.decoder(a, [group for group in groups if group.layers])


def _scales_local_rope(a: Architecture) -> bool:
    return a.rope_type != "default" if a.scale_local_rope is None else a.scale_local_rope


class Gemma3Format(_gemma.SandwichFormat):
    """transformers' Gemma 3. An export is the text model alone."""

    model_type = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    other_types = (_WITH_IMAGES,)
    other_classes = ("Gemma3ForConditionalGeneration",)
    period = _PERIOD
    tensors = {**_gemma.tensors(_gemma.SANDWICH_NORMS), **_format.qk_norm_tensors()}
    other_prefixes = {
        "model.": ("language_model.model.", "model.language_model."),
        "lm_head.": ("language_model.lm_head.",),
    }
    skipped = "*vision_tower.*", "*multi_modal_projector.*"
    defaults: Settings = {
        **_gemma.SandwichFormat.defaults,
        "vocab_size": 262_208,
        "max_position_embeddings": 2**17,
    }

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        keys = super().read_settings(settings)
        if settings.get("model_type") == _WITH_IMAGES:
            keys["final_logits_soft_cap"] = 0.0
        require_sizes(settings, "sliding_window_pattern", "max_position_embeddings")
        layers = int(settings["num_hidden_layers"])
        usual = _windows.every(settings.get("sliding_window_pattern", _PERIOD), layers)
        kinds = _windows.read_types(settings, usual)
        window = _windows.read_settings(settings, kinds, _windows.every(_PERIOD, layers))
        return keys | window | _rope_keys(settings)

    def remarks(self, settings: Settings) -> Iterator[str]:
        ignored = ["attn_logit_softcapping"]
        if settings.get("model_type") == _WITH_IMAGES:
            ignored.append("final_logit_softcapping")
        ignored = [f"{name}={settings[name]}" for name in ignored if settings.get(name)]
        if any(rope.get("truncate") is False for rope in _rope_by_type(settings).values()):
            ignored.append("truncate=False")
        for setting in ignored:
            yield f"{setting} is not applied, as transformers does not apply it in this model"

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        _format.refuse_export(
            a,
            attn_logits_soft_cap=a.attn_logits_soft_cap,
            rope_truncate=a.rope_type == "yarn" and not a.rope_truncate,
        )
        settings = super().write_settings(a, positions)
        settings["rope_local_base_freq"] = _gemma.local_theta(a)
        if (scaling := settings["rope_scaling"]) and _scales_local_rope(a):
            settings["rope_parameters"] = {  # The older spelling cannot say this.
                GLOBAL: scaling | {"rope_theta": a.rope_max_timescale},
                LOCAL: scaling | {"rope_theta": _gemma.local_theta(a)},
            }
        # For the versions of transformers that do not read layer_types.
        kinds = settings["layer_types"]
        period = kinds.index(GLOBAL) + 1 if GLOBAL in kinds else max(_PERIOD, a.layers + 1)
        if kinds == _windows.every(period, a.layers):
            settings["sliding_window_pattern"] = period
        return settings


def _rope_by_type(settings: Settings) -> dict[str, Settings]:
    """Returns the rotary settings of each layer type, from either spelling."""
    nested = _rope.as_object(settings, "rope_parameters")
    for kind in nested:
        require_one_of("a layer type in rope_parameters", kind, [GLOBAL, LOCAL])
    require_between(settings, "rope_local_base_freq", 1, 1e30)
    thetas = {
        GLOBAL: settings.get("rope_theta", 1e6),
        LOCAL: settings.get("rope_local_base_freq", 1e4),
    }
    own = {kind: _rope.as_object(nested, kind) for kind in thetas}
    if scaling := _rope.as_object(settings, "rope_scaling"):
        own[GLOBAL] |= {"rope_type": scaling.get("type", "default")} | scaling
    return {kind: _rope.parameters({"rope_parameters": own[kind]}, thetas[kind]) for kind in own}


def _rope_keys(settings: Settings) -> dict[str, Any]:
    _format.require_fixed(settings, {"partial_rotary_factor": 1})
    whole, local = (
        # transformers looks for `truncate` above the layer types, and so never finds it.
        _rope.read_parameters(rope | {"truncate": True}, settings.get("max_position_embeddings"))
        for rope in _rope_by_type(settings).values()
    )
    theta = local["rope_max_timescale"]
    is_scaled = local["rope_type"] != "default" or bool(local["rope_scaling"])
    if is_scaled and local != whole | {"rope_max_timescale": theta}:
        raise ValueError(
            f"rope_parameters: a scaling of {LOCAL} that differs from that of {GLOBAL} is not "
            "supported"
        )
    return whole | {"local_rope_max_timescale": theta, "scale_local_rope": is_scaled}


FAMILY = Family(decoder, Gemma3Format(), keys=(*_gemma.LATER_KEYS, "scale_local_rope"))
