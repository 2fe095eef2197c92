"""The rotary embedding, as llama.cpp takes it."""

import dataclasses
from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.models.layers.rope import (
    LinearScaling,
    RopeConfig,
    YarnScaling,
    yarn_magnitude,
)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """A rotary embedding in a GGUF file.

    Attributes:
      metadata: its settings, without the architecture's name.
      divisors: of each frequency, float32 [head size / 2]; None if the settings say it all.
    """

    metadata: dict[str, Any]
    divisors: np.ndarray | None = None


def convert(config: RopeConfig, size: int, takes_frequencies: bool) -> Rotary:
    """Returns the rotation of `size` elements of a head.

    llama.cpp has linear scaling, and YaRN with its usual blend. Any other scaling needs an
    architecture that `takes_frequencies`.

    Raises:
      UserError: if llama.cpp would rotate by other angles.
    """
    theta, scaling, magnitude = config.max_timescale, config.scaling, config.magnitude
    metadata: dict[str, Any] = {"rope.dimension_count": size, "rope.freq_base": float(theta)}
    divisors = None
    if scaling and scaling.factor != 1:
        frequency = theta ** -(np.arange(0, size, 2) / size)
        kept, factor = scaling.kept(frequency, theta), float(scaling.factor)
        if isinstance(scaling, LinearScaling):
            metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
        elif isinstance(scaling, YarnScaling) and np.array_equal(
            kept, _as_in_llama_cpp(scaling).kept(frequency, theta)
        ):
            metadata |= {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": factor,
                "rope.scaling.original_context_length": scaling.original_length,
            }
            magnitude /= yarn_magnitude(factor)  # llama.cpp multiplies by that itself.
        elif takes_frequencies:
            divisors = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
        else:
            raise _refusal(scaling)
    if magnitude != 1:
        metadata["rope.scaling.attn_factor"] = float(magnitude)
    return Rotary(metadata, divisors)


def _as_in_llama_cpp(scaling: YarnScaling) -> YarnScaling:
    """Returns the scaling with the three settings that llama.cpp fixes, whatever the file says."""
    return dataclasses.replace(scaling, beta_fast=32, beta_slow=1, truncate=True)


def _refusal(scaling: object) -> UserError:
    if not isinstance(scaling, YarnScaling):
        return UserError(
            "rope_scaling=llama3, or rope_type=llama3.1 with rope_use_scale, cannot be exported as "
            "GGUF: llama.cpp has Llama 3's scaling only in Llama, Mistral, Mixtral, Qwen2 and "
            "Granite. export_format=huggingface keeps it"
        )
    keys = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "rope_truncate": "truncate"}
    ours, theirs = vars(scaling), vars(_as_in_llama_cpp(scaling))
    differing = {key: name for key, name in keys.items() if ours[name] != theirs[name]}
    given, fixed = (
        " ".join(f"{key}={values[name]}" for key, name in differing.items())
        for values in (ours, theirs)
    )
    return UserError(
        f"{given} cannot be exported as GGUF: in this family llama.cpp always computes YaRN with "
        f"{fixed}, which changes the answers a little. To accept that, add {fixed}"
    )
