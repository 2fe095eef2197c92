"""Chooses the llama.cpp architecture that computes the same function as one of our models."""

from collections.abc import Callable

from maxtext.checkpoints.gguf import deepseek, gemma, gpt, hybrid, llama
from maxtext.checkpoints.gguf.architecture import GgufArchitecture
from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.errors import UserError
from maxtext.models import families
from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig

# By the family whose tensors an export for transformers has.
BY_FAMILY: dict[str, Callable[[Architecture, DecoderConfig, int], GgufArchitecture]] = {
    "llama2": llama.Llama,
    "mistral": llama.Llama,
    "mixtral": llama.Llama,
    "qwen2": llama.qwen2,
    "qwen3": llama.Qwen3,
    "qwen3_moe": llama.Qwen3Moe,
    "qwen3_next": hybrid.Qwen3Next,
    "qwen3_5": hybrid.Qwen35Moe,
    "qwen3_5_dense": hybrid.Qwen35,
    "granite": llama.Granite,
    "granite_moe": llama.GraniteMoe,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gpt2": gpt.Gpt2,
    "gpt_oss": gpt.GptOss,
    "deepseek": deepseek.Deepseek,
}


def choose(exporter: Exporter, trained_positions: int) -> GgufArchitecture:
    """Returns the architecture for a model. Raises UserError if llama.cpp has none."""
    keys = exporter.architecture
    exported_as = families.get(keys.decoder_block).exported_as
    if (family := exported_as(keys) if exported_as else keys.decoder_block) not in BY_FAMILY:
        raise UserError(
            f"decoder_block={keys.decoder_block} cannot be exported as GGUF, as llama.cpp has no "
            f"such model. It has {', '.join(BY_FAMILY)}"
        )
    settings = exporter.settings(trained_positions)  # It refuses what those tensors cannot express.
    positions = settings[exporter.layout.positions_setting]
    return BY_FAMILY[family](keys, exporter.model.config.decoder, positions)
