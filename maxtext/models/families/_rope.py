"""Builds the rotary embedding from the rope_* keys, and converts those to and from config.json.

transformers 4 has the settings rope_theta and rope_scaling. Version 5 has both in rope_parameters,
which a model with several kinds of layer divides by layer type.
"""

from typing import Any

from maxtext.errors import UserError, shorten
from maxtext.models.architecture import Architecture
from maxtext.models.family import Settings, require_between, require_one_of, require_sizes
from maxtext.models.layers.rope import (
    LinearScaling,
    Llama3Scaling,
    RopeConfig,
    Scaling,
    YarnScaling,
    yarn_magnitude,
)

# The defaults of these keys. Reading a config.json sets all of them, so that a value from a model's
# YAML file cannot apply to weights that were trained without it.
_PLAIN_KEYS = {
    "rope_type": "default",
    "rope_scaling": "",
    "rope_min_timescale": 1,
    "rope_linear_scaling_factor": 1.0,
    "rope_interleave": True,
}


def from_keys(a: Architecture) -> RopeConfig:
    """Returns the rotary embedding that the keys describe."""
    if a.rope_type != "yarn":
        interleaved = a.rope_type == "llama3.1"
        return RopeConfig(a.rope_min_timescale, a.rope_max_timescale, interleaved, _scaling(a))
    scaling = YarnScaling(
        a.rope_factor, a.original_max_position_embeddings, a.beta_fast, a.beta_slow, a.rope_truncate
    )
    usual = yarn_magnitude(a.rope_factor) if a.rope_attention_scaling else 1.0
    magnitude = a.rope_attention_factor or usual
    return RopeConfig(1, a.rope_max_timescale, a.rope_interleave, scaling, magnitude)


def _scaling(a: Architecture) -> Scaling | None:
    if a.rope_scaling == "llama3" or (a.rope_type == "llama3.1" and a.rope_use_scale):
        turns = a.rope_low_freq_factor, a.rope_high_freq_factor
        return Llama3Scaling(a.rope_scaling_factor, a.rope_original_length, *turns)
    if a.rope_scaling == "linear":
        return LinearScaling(a.rope_scaling_factor)
    if a.rope_type == "default" and a.rope_linear_scaling_factor != 1:
        return LinearScaling(a.rope_linear_scaling_factor)
    return None


def parameters(settings: Settings, default_theta: float = 10_000) -> Settings:
    """Returns a config.json's rotary settings as transformers 5 spells them, without nulls.

    The result always has rope_type and rope_theta.
    """
    new, old = (as_object(settings, name) for name in ("rope_parameters", "rope_scaling"))
    beside = "rope_theta", "partial_rotary_factor"
    rope = {name: x[name] for x in (settings, new) for name in beside if name in x} | (old or new)
    if "original_max_position_embeddings" in settings:  # Here the outer one counts.
        rope["original_max_position_embeddings"] = settings["original_max_position_embeddings"]
    return {"rope_type": rope.get("type", "default"), "rope_theta": default_theta} | rope


def as_object(settings: Settings, name: str) -> Settings:
    """Returns a setting that is an object, without its nulls. It is empty if there is none."""
    if not isinstance(part := settings.get(name), dict | None):
        raise ValueError(f"{name}={shorten(part)} must be an object, or null")
    return {key: value for key, value in (part or {}).items() if value is not None}


def read_settings(
    settings: Settings, default_theta: float = 10_000, default_positions: int | None = None
) -> dict[str, Any]:
    """Returns the rotary keys for a config.json whose layers all rotate alike.

    The defaults are those of transformers' class, for rope_theta and max_position_embeddings.

    Raises:
      KeyError: for a setting that is missing.
      ValueError: for one that we cannot compute.
    """
    require_sizes(settings, "max_position_embeddings")
    positions = settings.get("max_position_embeddings", default_positions)
    return read_parameters(parameters(settings, default_theta), positions)


def read_parameters(rope: Settings, positions: int | None) -> dict[str, Any]:
    """Returns the keys for the result of `parameters`, in a model of so many positions.

    They pair the two halves of a head, as most of transformers' classes do.
    """
    require_one_of("rope_type", kind := rope["rope_type"], ["default", "linear", "llama3", "yarn"])
    require_one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
    require_between(rope, "rope_theta", 1, 1e30)
    require_between(rope, "factor", 1e-3, 1e9)
    require_sizes(rope, "original_max_position_embeddings")
    keys = _PLAIN_KEYS | {"rope_max_timescale": rope["rope_theta"]}
    if positions:
        rope = {"original_max_position_embeddings": positions} | rope
    if kind == "yarn":
        return keys | _yarn_keys(rope, positions)
    if kind != "default":
        keys |= {"rope_scaling": kind, "rope_scaling_factor": rope["factor"]}
    return keys | _llama3_keys(rope) if kind == "llama3" else keys


def _llama3_keys(rope: Settings) -> dict[str, Any]:
    require_between(rope, "low_freq_factor", 1e-9, 1e9)
    require_between(rope, "high_freq_factor", 1e-9, 1e9)
    low, high = rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)
    if low >= high:
        raise ValueError(f"low_freq_factor={low} must be below high_freq_factor={high}")
    return {
        "rope_original_length": rope["original_max_position_embeddings"],
        "rope_low_freq_factor": low,
        "rope_high_freq_factor": high,
    }


def _yarn_keys(rope: Settings, positions: int | None) -> dict[str, Any]:
    for name in "beta_fast", "beta_slow", "mscale", "mscale_all_dim":  # 0 means unset.
        require_between(rope, name, 0, 1e9)
    require_between(rope, "attention_factor", 1e-9, 1e9)
    require_one_of("truncate", rope.get("truncate", True), [False, True])
    if rope["rope_theta"] == 1:
        raise ValueError("rope_theta=1 must be above 1 for rope_type='yarn'")
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor", positions / original) if positions else rope["factor"]
    magnitude = rope.get("attention_factor")
    if not magnitude and (own := rope.get("mscale")) and (whole := rope.get("mscale_all_dim")):
        magnitude = yarn_magnitude(factor, own) / yarn_magnitude(factor, whole)
    return {
        "rope_type": "yarn",
        "rope_factor": factor,
        "original_max_position_embeddings": original,
        "max_position_embeddings": positions or max(original, int(original * factor)),
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "rope_truncate": rope.get("truncate", True),
        "rope_interleave": False,
        "rope_attention_scaling": magnitude is None,
        "rope_attention_factor": None if magnitude == 1 else magnitude,
    }


def write_settings(a: Architecture, positions: int) -> Settings:
    """Returns the rotary settings of a model that was trained on up to so many positions.

    They are in the older spelling, which every version reads: 4.51 silently ignores the newer.
    They do not say which elements are paired. The exported weights must see to that.

    Raises:
      UserError: for a key that transformers cannot express.
    """
    rope = from_keys(a)
    if rope.min_timescale != 1:
        raise UserError(
            f"rope_min_timescale={a.rope_min_timescale} cannot be exported: in transformers it is 1"
        )
    if isinstance(rope.scaling, Llama3Scaling):
        positions = max(positions, int(rope.scaling.original_length * rope.scaling.factor))
    elif isinstance(rope.scaling, YarnScaling):
        positions = max(positions, a.max_position_embeddings)
    return {
        "max_position_embeddings": positions,
        "rope_theta": rope.max_timescale,
        "rope_scaling": _scaling_settings(rope),
    }


def _scaling_settings(rope: RopeConfig) -> Settings | None:
    match rope.scaling:
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, original_length, low, high):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": original_length,
            }
        case YarnScaling(factor, original_length, beta_fast, beta_slow, truncate):
            settings = {
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original_length,
                "beta_fast": beta_fast,
                "beta_slow": beta_slow,
            }
            if not truncate:
                settings["truncate"] = False
            if rope.magnitude != yarn_magnitude(factor):
                settings["attention_factor"] = rope.magnitude
            return settings
    return None
