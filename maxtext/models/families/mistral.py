"""Mistral: Llama's layers, which transformers can give a sliding window."""

from collections.abc import Sequence
from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.families import _windows, llama2
from maxtext.models.families._windows import GLOBAL, LOCAL
from maxtext.models.family import Family, Settings, require_sizes


class WindowedFormat(llama2.LlamaFormat):
    """A Llama with a window on all of its layers, or on some."""

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        keys = super().read_settings(settings)
        if not (size := self.window_size(settings)):
            return keys
        kinds = _windows.read_types(settings, self.usual_types(settings))
        if GLOBAL not in kinds:
            return keys | {"attention_type": "local_sliding", "sliding_window_size": size}
        return (
            keys | {"sliding_window_size": size, "layer_types": kinds} if LOCAL in kinds else keys
        )

    def window_size(self, settings: Settings) -> int:
        """Returns the window of those layers that have one, or 0."""
        if size := settings.get("sliding_window", 4096):
            require_sizes(settings, "sliding_window")
        return size or 0

    def usual_types(self, settings: Settings) -> list[str]:
        """Returns the layer types of a config.json that has a window, and does not list them."""
        return [LOCAL] * int(settings["num_hidden_layers"])

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        a = architecture
        own: Settings = {"sliding_window": a.sliding_window_size or None}
        if a.sliding_window_size and a.layer_types:
            own["layer_types"] = a.layer_types
        return super().write_settings(a, positions) | own


class MistralFormat(WindowedFormat):
    """transformers' Mistral; and its Ministral, which is a Mistral with layer_types."""

    model_type = "mistral"
    class_name = "MistralForCausalLM"
    other_types: Sequence[str] = ("ministral",)
    other_classes: Sequence[str] = ("MinistralForCausalLM",)
    has_attention_bias = False

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        settings = super().write_settings(architecture, positions)
        if "layer_types" in settings:
            settings |= {"model_type": self.other_types[0], "architectures": [*self.other_classes]}
        return settings


FAMILY = Family(llama2.decoder, MistralFormat(), llama2.closest_family, keys=("layer_types",))
