"""Mistral: Llama's layers, which transformers can give a sliding window."""

from maxtext.models.architecture import Architecture
from maxtext.models.families import llama2
from maxtext.models.family import Family, Settings, require_sizes


class MistralFormat(llama2.LlamaFormat):
    """transformers' Mistral."""

    model_type = "mistral"
    class_name = "MistralForCausalLM"

    def window(self, settings: Settings) -> int:
        if size := settings.get("sliding_window", 4096):
            require_sizes(settings, "sliding_window")
        return size or 0

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        window = {"sliding_window": architecture.sliding_window_size or None}
        return super().write_settings(architecture, positions) | window


FAMILY = Family(llama2.decoder, MistralFormat(), llama2.closest_family)
