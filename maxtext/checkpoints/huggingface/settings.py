"""Between a model's config.json and our architecture keys."""

from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.errors import UserError, shorten

Keys = dict[str, Any]
_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu", "relu": "relu"}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "base_emb_dim",
    "intermediate_size": "base_mlp_dim",
    "num_hidden_layers": "base_num_decoder_layers",
    "num_attention_heads": "base_num_query_heads",
}
# Settings that we take only at this value.
_FIXED = {
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "quantization_config": None,
}
# How transformers computes these families. Other values would misread the weights.
CONVENTIONS = {
    "fold_query_scale": False,
    "rope_type": "default",
    "rope_min_timescale": 1,
    "normalize_embedding_logits": False,
    "fused_qkv": False,
    "trainable_position_size": -1,
    "global_parameter_scale": 1,
}


def architecture(folder: Folder) -> Keys:
    theirs = {
        k: v for k, v in folder.read_json("config.json").items() if v is not None or "window" in k
    }
    try:
        return _architecture(theirs)
    except KeyError as error:
        raise UserError(f"{folder.name}/config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{folder.name}/config.json: {error}") from None


def _one_of(name: str, value: Any, choices: Any) -> Any:
    if value not in list(choices):
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={shorten(value)} is not supported, only {allowed}")
    return value


def _architecture(theirs: Keys) -> Keys:
    kind = _one_of("model_type", theirs["model_type"], _CLASSES)
    for name in theirs.get("architectures", []):
        _one_of("architectures", name, [f"{_CLASSES[kind]}ForCausalLM"])
    # transformers 4 has rope_theta and rope_scaling; 5 has both in rope_parameters.
    rope = theirs.get("rope_parameters", {}) | theirs.get("rope_scaling", {})
    for name, value in _FIXED.items():
        if (kind, name) != ("qwen2", "attention_bias"):  # It always has them.
            _one_of(name, (theirs | rope).get(name, value), [value])
    scaling = rope.get("rope_type", rope.get("type", "default"))
    _one_of("rope_type", scaling, ["default", "linear", "llama3"])
    activation = _one_of("hidden_act", theirs.get("hidden_act", "silu"), _ACTIVATIONS)
    heads, window = theirs["num_attention_heads"], _window(kind, theirs)
    head_size = 128 if kind == "qwen3" else theirs["hidden_size"] // heads
    keys = {ours: theirs[name] for name, ours in _SIZES.items()} | CONVENTIONS
    if scaling != "default":
        keys |= {"rope_scaling_factor": rope["factor"]}
    if scaling == "llama3":
        keys |= {"rope_original_length": rope["original_max_position_embeddings"]}
    return keys | {
        "decoder_block": "llama2" if kind == "llama" else kind,
        "base_num_kv_heads": theirs.get("num_key_value_heads", heads),
        "head_dim": theirs.get("head_dim", head_size),
        "mlp_activations": [_ACTIVATIONS[activation], "linear"],
        "normalization_layer_epsilon": theirs.get("rms_norm_eps", 1e-6),
        "logits_via_embedding": theirs.get("tie_word_embeddings", False),
        "use_qk_norm": kind == "qwen3",
        "attention_bias": kind == "qwen2",
        "rope_max_timescale": rope.get("rope_theta", theirs.get("rope_theta", 10_000)),
        "rope_scaling": "" if scaling == "default" else scaling,
        "attention_type": "local_sliding" if window else "global",
        "sliding_window_size": window,
    }


def _window(kind: str, theirs: Keys) -> int:
    size, layers = theirs.get("sliding_window", 4096) or 0, theirs["num_hidden_layers"]
    if kind == "mistral" or not (kind.startswith("qwen") and theirs.get("use_sliding_window")):
        return size if kind == "mistral" else 0
    full = min(layers, theirs.get("max_window_layers", 28))
    if "layer_types" in theirs:
        full = theirs["layer_types"].count("full_attention")
    if size and 0 < full < layers:
        raise ValueError("use_sliding_window on only some of the layers is not supported")
    return 0 if full else size


def tokenizer(folder: Folder) -> Keys:
    if not (model := folder.read_json("tokenizer.json")):
        path = folder.find("tokenizer.model")
        return {"tokenizer_type": "sentencepiece", "tokenizer_path": path} if path else {}
    # As transformers does: a beginning token is added only if the tokenizer itself adds one.
    adds_first = "'single': [{'SpecialToken'" in str(model.get("post_processor"))
    return {"tokenizer_type": "huggingface", "tokenizer_path": folder.name, "add_bos": adds_first}


def origin(folder: Folder) -> Keys:
    """What a run carries along from the model that it started from, for export and generation."""
    theirs = folder.read_json("config.json")
    tokens = {k: theirs[k] for k in ("bos_token_id", "eos_token_id", "pad_token_id") if k in theirs}
    return {
        "dtype": theirs.get("dtype") or theirs.get("torch_dtype"),
        "max_position_embeddings": theirs.get("max_position_embeddings"),
        "generation_config": tokens | folder.read_json("generation_config.json"),
    }


def to_config(keys: Mapping[str, Any], dtype: str, positions: int) -> Keys:
    """Folded scales, neighbouring rotary pairs and LoRA are not here: they go into the weights."""
    window, activations = keys["sliding_window_size"], keys["mlp_activations"]
    names = {ours: name for name, ours in _ACTIVATIONS.items()}
    kind = "mistral" if window or keys["decoder_block"] == "mistral" else "llama"
    kind = "qwen3" if keys["use_qk_norm"] else "qwen2" if keys["attention_bias"] else kind
    unsupported = {
        "decoder_block": keys["decoder_block"] == "gpt3",
        "mlp_activations": activations[0] not in names or activations[1:] != ["linear"],
        "fused_qkv": keys["fused_qkv"],
        "trainable_position_size": keys["trainable_position_size"] > 0,
        "rope_min_timescale": keys["rope_min_timescale"] != 1,
        "attention_bias": keys["attention_bias"] and keys["use_qk_norm"],
    }
    for key in filter(unsupported.get, unsupported):
        raise UserError(f"{key}={keys[key]} cannot be exported: no Llama, Mistral or Qwen has that")
    scaled = keys["rope_type"] == "llama3.1" and keys["rope_use_scale"]
    rope = {"rope_type": "llama3" if scaled else keys["rope_scaling"]}
    rope["factor"] = keys["rope_scaling_factor"]
    if rope["rope_type"] == "llama3":
        original = keys["rope_original_length"]
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope |= {"original_max_position_embeddings": original}
        positions = max(positions, int(original * rope["factor"]))
    config = {name: keys[ours] for name, ours in _SIZES.items()} | {
        "architectures": [f"{_CLASSES[kind]}ForCausalLM"],
        "model_type": kind,
        "num_key_value_heads": keys["base_num_kv_heads"],
        "head_dim": keys["head_dim"],
        "hidden_act": names[activations[0]],
        "rms_norm_eps": keys["normalization_layer_epsilon"],
        "tie_word_embeddings": keys["logits_via_embedding"],
        "max_position_embeddings": positions,
        # The older spellings, which every version reads. 4.51 silently ignores the newer.
        "rope_theta": keys["rope_max_timescale"],
        "rope_scaling": rope if rope["rope_type"] else None,
        "torch_dtype": dtype,
    }
    if kind != "llama":
        config["sliding_window"] = window or None
    if kind.startswith("qwen"):
        config |= {"use_sliding_window": bool(window), "max_window_layers": 0}
    return config
