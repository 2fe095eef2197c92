"""Helpers for the families' `HuggingFaceFormat`s: the usual config.json settings and tensor names.

"Settings" are the entries of transformers' config.json, and "keys" are our architecture keys. A
function that reads settings raises KeyError for one that is missing, and ValueError, which names
it, for one that we do not support. One that writes them raises UserError, which names the key.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maxtext.errors import UserError, shorten
from maxtext.models import families, params
from maxtext.models.architecture import MAX_EXPERTS, MAX_LAYERS, Architecture
from maxtext.models.family import (
    Settings,
    Stored,
    TensorMap,
    require_between,
    require_one_of,
    require_sizes,
)
from maxtext.models.layers.attention import AttentionConfig

LAYER = "model.layers.{layer}."
OUTER_TENSORS = {
    params.EMBEDDING: "model.embed_tokens.weight",
    params.FINAL_NORM: "model.norm.weight",
    params.HEAD: "lm_head.weight",
}
NORM_TENSORS = {
    "pre_self_attention_layer_norm/scale": LAYER + "input_layernorm.weight",
    "post_self_attention_layer_norm/scale": LAYER + "post_attention_layernorm.weight",
}
# How transformers computes these models, where MaxText has another way too.
CONVENTIONS = {
    "fold_query_scale": False,
    "rope_type": "default",
    "rope_min_timescale": 1,
    "normalize_embedding_logits": False,
    "fused_qkv": False,
    "trainable_position_size": -1,
    "global_parameter_scale": 1,
}
FIXED_KEYS = (*CONVENTIONS, "decoder_block", "mlp_activations", "rope_interleave")
# From transformers' names to ours. An export takes the first that fits.
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"], "gelu"),
    **dict.fromkeys(["gelu", "gelu_python"], "exact_gelu"),
    "relu": "relu",
}
# The most that each size may be: far above any published model's.
SIZE_LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**18,
    "intermediate_size": 2**20,
    "moe_intermediate_size": 2**20,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_dim": 2**13,
}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
_MLP = {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}


def attention_tensors(ours: str = "self_attention", biases: bool = False) -> dict[str, str]:
    """Returns the tensors of the four projections of the attention layer that we name `ours`."""
    kinds = {"kernel": "weight", "bias": "bias"} if biases else {"kernel": "weight"}
    return {
        f"{ours}/{projection}/{kind}": f"{LAYER}self_attn.{theirs}.{their_kind}"
        for projection, theirs in _PROJECTIONS.items()
        for kind, their_kind in kinds.items()
    }


def qk_norm_tensors(ours: str = "self_attention") -> dict[str, str]:
    """Returns the tensors of that attention layer's norms of the queries and the keys."""
    return {
        f"{ours}/query_norm/scale": LAYER + "self_attn.q_norm.weight",
        f"{ours}/key_norm/scale": LAYER + "self_attn.k_norm.weight",
    }


def mlp_tensors(ours: str = "mlp", theirs: str = "mlp") -> dict[str, str]:
    """Returns the tensors of a gated MLP."""
    return {f"{ours}/{name}/kernel": f"{LAYER}{theirs}.{x}.weight" for name, x in _MLP.items()}


def fused_experts(ours: str, gate_up: str, down: str) -> TensorMap:
    """Returns the layout in which two tensors hold all of a layer's experts, gate rows first."""
    return {
        f"{ours}/wi_0": Stored(LAYER + gate_up, part=0, parts=2),
        f"{ours}/wi_1": Stored(LAYER + gate_up, part=1, parts=2),
        f"{ours}/wo": LAYER + down,
    }


def mixture_tensors(ours: str) -> TensorMap:
    """Returns the router and the experts under `mlp`: with a tensor for each expert, or fused."""
    each = {
        f"{ours}/{name}": f"{LAYER}mlp.experts.{{expert}}.{x}.weight" for name, x in _MLP.items()
    }
    fused = fused_experts(ours, "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    return {f"{ours}/gate/kernel": LAYER + "mlp.gate.weight", **either(each, fused)}


def either(*layouts: TensorMap) -> TensorMap:
    """Merges alternative layouts of tensors. Loading takes whichever the files have.

    An export takes the first.
    """
    choices: dict[str, tuple[str | Stored, ...]] = {}
    for layout in layouts:
        for name, own in layout.items():
            choices[name] = choices.get(name, ()) + (own if isinstance(own, tuple) else (own,))
    return choices


def require_fixed(settings: Settings, fixed: Mapping[str, Any]) -> None:
    """Refuses any of these settings that is present with another value."""
    for name, value in fixed.items():
        require_one_of(name, settings.get(name, value), [value])


def read_flag(settings: Settings, name: str, default: bool = False) -> bool:
    """Returns a setting that is true or false."""
    require_one_of(name, value := settings.get(name, default), [False, True])
    return bool(value)


def read_sizes(settings: Settings) -> dict[str, Any]:
    """Returns `CONVENTIONS`, and the keys of the sizes, the norms' epsilon and a tied head.

    The size of a head is left to `head_dim`, as not every model has just one.
    """
    for name, most in SIZE_LIMITS.items():
        require_sizes(settings, name, most=most)
    require_between(settings, "rms_norm_eps", 1e-30, 1)
    heads = settings["num_attention_heads"]
    if heads % (kv_heads := settings.get("num_key_value_heads", heads)):
        raise ValueError(f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}")
    return CONVENTIONS | {
        "vocab_size": settings["vocab_size"],
        "base_emb_dim": settings["hidden_size"],
        "base_mlp_dim": settings["intermediate_size"],
        "base_num_decoder_layers": settings["num_hidden_layers"],
        "base_num_query_heads": heads,
        "base_num_kv_heads": kv_heads,
        "normalization_layer_epsilon": settings.get("rms_norm_eps", 1e-6),
        "logits_via_embedding": read_flag(settings, "tie_word_embeddings"),
    }


def write_sizes(a: Architecture) -> Settings:
    """Returns the settings that `read_sizes` reads."""
    refuse_export(a, trainable_position_size=a.trainable_position_size > 0, fused_qkv=a.fused_qkv)
    return {
        "vocab_size": a.vocab_size,
        "hidden_size": a.width,
        "intermediate_size": a.mlp_width,
        "num_hidden_layers": a.layers,
        "num_attention_heads": a.heads,
        "num_key_value_heads": a.kv_heads,
        "rms_norm_eps": a.normalization_layer_epsilon,
        "tie_word_embeddings": a.logits_via_embedding,
    }


def head_dim(settings: Settings) -> int:
    """Returns the size of a rotated head that a config.json gives, or implies."""
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    if (size := settings.get("head_dim", width // heads)) % 2 or not size:
        implied = f"hidden_size={width} over num_attention_heads={heads}"
        given = f"head_dim={size}" if "head_dim" in settings else implied
        raise ValueError(f"{given} must be even and above 0, as a head rotates in pairs")
    return size


def read_activation(settings: Settings, name: str = "hidden_act", default: str = "silu") -> str:
    """Returns our name for the activation that a setting names."""
    require_one_of(name, theirs := settings.get(name, default), _ACTIVATIONS)
    return _ACTIVATIONS[theirs]


def write_activation(a: Architecture, gated: bool = True) -> str:
    """Returns transformers' name for the activation of an MLP that is gated, or plain."""
    activation, *others = a.mlp_activations
    names = [theirs for theirs, ours in _ACTIVATIONS.items() if ours == activation]
    refuse_export(a, mlp_activations=not names or others != ["linear"] * gated)
    return names[0]


def read_experts(settings: Settings, *count_names: str) -> dict[str, Any]:
    """Returns how many experts there are, and how many a token takes.

    `count_names` are the spellings of the first. Where two are present, the earlier counts.
    """
    name = next((name for name in count_names if name in settings), count_names[-1])
    require_sizes(settings, name, "num_experts_per_tok", most=MAX_EXPERTS)
    count, chosen = settings[name], settings["num_experts_per_tok"]
    if chosen > count:
        raise ValueError(f"num_experts_per_tok={chosen} is more than {name}={count}")
    return {"num_experts": count, "num_experts_per_tok": chosen}


def balance_remarks(settings: Settings) -> Iterator[str]:
    """Yields a line for the log if transformers would add its own balance loss to the loss."""
    weight = settings.get("router_aux_loss_coef", 0.001)
    if settings.get("output_router_logits") and weight:
        yield (
            f"router_aux_loss_coef={shorten(weight)} is not applied; load_balance_loss_weight "
            "weights the balance loss here"
        )


def first_attention(a: Architecture) -> AttentionConfig:
    """Returns the attention layer of the first block, as the model's own family builds it."""
    mixer = families.get(a.decoder_block).decoder(a).groups[0].cycle[0].mixer
    assert isinstance(mixer, AttentionConfig)
    return mixer


def export_attention(attention: AttentionConfig, name: str, x: np.ndarray) -> np.ndarray:
    """Undoes a folded scale and neighbouring rotary pairs, in a weight such as "query/kernel"."""
    module = name.partition("/")[0]
    if attention.folded_scale and module == ("query_norm" if attention.qk_norm else "query"):
        x = x / attention.score_scale
    is_rotated = module in ("query", "key", "query_norm", "key_norm")
    if is_rotated and attention.rope and attention.rope.interleaved:
        x = np.concatenate([x[..., ::2], x[..., 1::2]], -1)
    return x


def export_final_norm(
    a: Architecture, name: str, x: np.ndarray, adds_one: bool = False
) -> np.ndarray:
    """Puts a tied head's normalisation into the final norm. Other weights stay as they are."""
    is_normalized = a.logits_via_embedding and a.normalize_embedding_logits
    if not is_normalized or name != params.FINAL_NORM:
        return x
    return (x + 1) * a.width**-0.5 - 1 if adds_one else x * a.width**-0.5


def refuse_export(a: Architecture, **is_unsupported: Any) -> None:
    """Raises UserError for the first keyword that is true. Each names an architecture key.

    A true value says that transformers' class cannot express the value which that key has.
    """
    for key, is_marked in is_unsupported.items():
        if is_marked:
            raise UserError(
                f"{key}={shorten(getattr(a, key))} cannot be exported: no class of transformers "
                f"has that with the other keys of this decoder_block={a.decoder_block}"
            )
