"""A family is data: which norm, which positions, which biases, and MaxText's names for them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Family:
    layer_norm: bool = False  # Centred, with a bias and 1 + scale; else RMS.
    biases: bool = False  # On every projection of a block.
    rotary: bool = True
    # 1 / sqrt(D) lives in the query kernel's initial values, and is not applied at run time.
    folded_query_scale: bool = False
    dropout_after_block: bool = True
    attention_norm: str = "pre_self_attention_layer_norm"
    mlp_norm: str | None = "post_self_attention_layer_norm"  # None: it is mlp/mlp_layer_norm.


FAMILIES = {
    "llama2": Family(folded_query_scale=True),
    "mistral": Family(folded_query_scale=True),
    "qwen2": Family(dropout_after_block=False),
    "qwen3": Family(dropout_after_block=False),
    "gpt3": Family(
        layer_norm=True,
        biases=True,
        rotary=False,
        attention_norm="pre_self_attention_norm",
        mlp_norm=None,
    ),
}
