"""Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values."""

from typing import Any

from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig
from maxtext.models.families import _standard, llama2
from maxtext.models.families._windows import GLOBAL, LOCAL
from maxtext.models.families.mistral import WindowedFormat
from maxtext.models.family import Family, Settings, require_one_of, require_sizes


def decoder(a: Architecture) -> DecoderConfig:
    """Returns Qwen2's layers."""
    traits = _standard.Traits(takes_attention_bias=True)
    return _standard.repeated(a, _standard.llama_block(a, traits, output_dropout=False))


class QwenFormat(WindowedFormat):
    """What transformers' Qwen models share: a window that is off unless a setting asks for it."""

    def window_size(self, settings: Settings) -> int:
        is_used = settings.get("use_sliding_window") or False
        require_one_of("use_sliding_window", is_used, [False, True])
        return super().window_size(settings) if is_used else 0

    def usual_types(self, settings: Settings) -> list[str]:
        if first := settings.get("max_window_layers", 28) or 0:
            require_sizes(settings, "max_window_layers")
        return [GLOBAL if i < first else LOCAL for i in range(int(settings["num_hidden_layers"]))]

    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        is_used = bool(architecture.sliding_window_size)
        window = {"use_sliding_window": is_used, "max_window_layers": 0}
        return super().write_settings(architecture, positions) | window


class Qwen2Format(QwenFormat):
    """transformers' Qwen2, which has its biases whatever the setting attention_bias says."""

    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    tokenizer_warning = (
        "Load this tokenizer with PreTrainedTokenizerFast: beside a Qwen2 model, AutoTokenizer "
        "applies Qwen2's own rules, and makes other ids"
    )
    has_attention_bias = False

    def read_settings(self, settings: Settings) -> dict[str, Any]:
        return super().read_settings(settings) | {"attention_bias": True}


FAMILY = Family(decoder, Qwen2Format(), llama2.closest_family, keys=("layer_types",))
