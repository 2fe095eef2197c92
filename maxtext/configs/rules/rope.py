"""Finds the keys of the rotary embedding that have no effect with the chosen rope_type."""

from maxtext.configs.schema import Config

_LENGTH_KEYS = "rope_factor", "original_max_position_embeddings", "max_position_embeddings"
_YARN_KEYS = (
    *_LENGTH_KEYS,
    "beta_fast",
    "beta_slow",
    "rope_truncate",
    "rope_interleave",
    "rope_attention_scaling",
    "rope_attention_factor",
)
_LLAMA3_KEYS = "rope_original_length", "rope_low_freq_factor", "rope_high_freq_factor"


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of the kinds of rotary embedding that were not chosen."""
    if c.decoder_block in ("gpt2", "gpt3"):
        keys = [key for key in Config.model_fields if key.startswith("rope_") or key in _YARN_KEYS]
        return dict.fromkeys(keys, f"decoder_block={c.decoder_block} rotates nothing")
    is_llama3 = c.rope_scaling == "llama3" or (c.rope_type == "llama3.1" and c.rope_use_scale)
    idle = ["rope_min_timescale"] if c.rope_type == "yarn" else [*_YARN_KEYS]
    if c.attention_type == "mla":  # These decide the scale of its scores, with any rope_type.
        idle = [key for key in idle if key not in _LENGTH_KEYS]
    if c.rope_type != "default":
        idle.append("rope_linear_scaling_factor")
    if c.rope_type != "llama3.1":
        idle.append("rope_use_scale")
    reasons = dict.fromkeys(idle, f"rope_type is {c.rope_type}")
    if not is_llama3:
        reasons |= dict.fromkeys(_LLAMA3_KEYS, "Llama 3's rotary scaling is off")
    if not (is_llama3 or c.rope_scaling):
        reasons["rope_scaling_factor"] = "rope_scaling is empty"
    if c.rope_type == "yarn" and c.rope_attention_factor:
        reasons["rope_attention_scaling"] = "rope_attention_factor is given"
    return reasons
