"""Mistral: Llama's layers, which transformers can give a sliding window."""

from maxtext.errors import shorten
from maxtext.models.architecture import Architecture
from maxtext.models.families import llama2
from maxtext.models.family import Family, Settings, require_one_of, require_sizes


class MistralFormat(llama2.LlamaFormat):
    """transformers' Mistral."""

    model_type = "mistral"
    class_name = "MistralForCausalLM"
    window_setting = "layer_types: a sliding window"  # What a refusal names.

    def window(self, settings: Settings) -> int:
        if size := settings.get("sliding_window", 4096):
            require_sizes(settings, "sliding_window")
        full_layers, layers = self.full_layers(settings), settings["num_hidden_layers"]
        if size and 0 < full_layers < layers:
            raise ValueError(f"{self.window_setting} on only some of the layers is not supported")
        return 0 if full_layers else size or 0

    def full_layers(self, settings: Settings) -> int:
        """Returns how many layers have no window.

        transformers takes a Mistral with layer_types for a Ministral, which follows them.
        """
        if not isinstance(kinds := settings.get("layer_types", []), list):
            raise ValueError(f"layer_types={shorten(kinds)} must be a list")
        for kind in kinds:
            require_one_of("layer_types", kind, ["full_attention", "sliding_attention"])
        return kinds.count("full_attention")

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        window = {"sliding_window": architecture.sliding_window_size or None}
        return super().write_settings(architecture, positions) | window


FAMILY = Family(llama2.decoder, MistralFormat(), llama2.closest_family)
