"""The tokenizer that text gets when the keys name none: that of the weights, else the model's."""

import logging

from maxtext.checkpoints.source import OrbaxSource, open_weights
from maxtext.configs.model_names import MODELS
from maxtext.configs.schema import Config
from maxtext.data.text import bundled

_LLAMA2_TOKENS = 32_000
log = logging.getLogger(__name__)


def may_have_default(c: Config) -> bool:
    """Returns whether the keys name no tokenizer, and a default could fit. It opens nothing."""
    if c.tokenizer_path or c.tokenizer_type == "bytes":
        return False
    return bool(_published_model(c)) or c.vocab_size >= _LLAMA2_TOKENS


def default_keys(c: Config) -> dict[str, str]:
    """Returns tokenizer_type and tokenizer_path for a config that `may_have_default`, or nothing.

    As in MaxText, a model that is not on the hub takes Llama 2's tokenizer. Weights that bring
    their own architecture never do: it would be a guess.
    """
    name, stored = _published_model(c), _keys_of_weights(c)
    if stored and not name:
        return {}
    if stored.get("tokenizer_type") == "bytes" or stored.get("tokenizer_path"):
        log.info("No tokenizer_path is set, so the weights' own tokenizer is used")
        return {key: stored[key] for key in ("tokenizer_type", "tokenizer_path")}
    model = name or "llama2-7b"
    kind, path = "huggingface", MODELS[model].repository
    if model.startswith("llama2") and c.tokenizer_type != "huggingface":
        kind, path = "sentencepiece", bundled.LLAMA2_PATH
    whose = f"the tokenizer of {name}" if name else "Llama 2's tokenizer"
    log.info(f"No tokenizer_path is set, so {whose} is used: {path}")
    return {"tokenizer_type": kind, "tokenizer_path": path}


def _published_model(c: Config) -> str:
    """Returns the model_name whose tokenizer is on the hub, or "". A teacher's comes first."""
    names = c.teacher_overrides.get("model_name", ""), c.model_name
    return next((name for name in names if name in MODELS and MODELS[name].repository), "")


def _keys_of_weights(c: Config) -> dict[str, str]:
    if c.load_parameters_path:
        return open_weights(c.load_parameters_path, c.hf_access_token).keys
    return OrbaxSource(c.load_full_state_path).keys if c.load_full_state_path else {}
