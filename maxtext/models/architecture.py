"""The keys that describe a model's architecture, under MaxText's names.

This is the one group of keys that lives below `configs`: checkpoints record it, a Hugging Face
config.json is translated to and from it, and a family turns it into layers. It does not load JAX.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from maxtext.keys import (
    Amount,
    Count,
    Dtype,
    Heads,
    Keys,
    Length,
    Positive,
    Size,
    SizeOrAuto,
    Width,
)

MAX_LAYERS = 4096
MAX_EXPERTS = 2**14
MAX_TAPS = 64
ExpertCount = Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
Activation = Literal["silu", "gelu", "exact_gelu", "relu", "sigmoid", "linear"]
# The families in which one of MaxText's layers is several blocks.
_BLOCKS_IN_A_LAYER = {"gemma2": 2}


class CommonKeys(Keys):
    """The architecture keys that every family reads."""

    decoder_block: str
    """The model family."""
    vocab_size: Length
    """Rows of the embedding: at least the tokenizer's size."""
    base_emb_dim: Width
    """Width of the model."""
    base_mlp_dim: Width
    """Width of the MLP."""
    base_num_decoder_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """Number of blocks; in gemma2, of pairs of blocks."""
    base_num_query_heads: Heads
    """Query heads."""
    base_num_kv_heads: Heads
    """Key-value heads; they must divide the query heads."""
    head_dim: Width
    """Size of a head."""
    global_parameter_scale: Annotated[int, Field(gt=0, le=2**16)]
    """A power of two that multiplies the parameters, by doubling the base_* keys in turn."""
    mlp_activations: Annotated[list[Activation], Field(min_length=1)]
    """One input projection for each; their results are multiplied. gelu is the tanh form."""
    normalization_layer_epsilon: Positive
    """Added to the mean square in each norm."""
    logits_via_embedding: bool
    """Tie the head to the embedding."""
    normalize_embedding_logits: bool
    """Divide a tied head's logits by the square root of the width."""
    tied_head_dtype: Literal["", Dtype]
    """Round a tied head's table to this. Empty means dtype; MaxText always uses bfloat16."""
    fused_qkv: bool
    """One kernel for queries, keys and values. Needs as many key-value heads as query heads."""
    use_qk_norm: bool
    """Normalise each query and key before rotating it."""
    attention_bias: bool
    """Biases on the queries, keys and values, in qwen2; in Gemma and gpt_oss, on the output too."""
    fold_query_scale: bool | None
    """Keep 1 / sqrt(head_dim) in the query kernel. Empty: as MaxText does for the family."""
    trainable_position_size: Annotated[int, Field(ge=-1, le=2**24)]
    """Learn an embedding for this many positions; -1 for none."""
    rope_type: Literal["default", "llama3.1", "yarn"]
    """default pairs the two halves of a head; llama3.1, neighbours; yarn has rope_interleave."""
    rope_use_scale: bool
    """With rope_type=llama3.1, stretch the long wavelengths."""
    rope_scaling: Literal["", "linear", "llama3"]
    """With rope_type=default, stretch all wavelengths, or the long ones as Llama 3 does."""
    rope_scaling_factor: Positive
    """How far they are stretched."""
    rope_original_length: Size
    """Llama 3's scaling stretches the wavelengths above this."""
    rope_low_freq_factor: Positive
    """Llama 3's scaling stretches the waves that turn at most so often in rope_original_length."""
    rope_high_freq_factor: Positive
    """It keeps those that turn at least so often, and blends the ones between."""
    rope_linear_scaling_factor: Positive
    """With rope_type=default, stretch all wavelengths by this, as rope_scaling=linear does."""
    rope_factor: Positive
    """How far YaRN stretches the long wavelengths."""
    original_max_position_embeddings: Size
    """The length that the model was trained on before YaRN."""
    max_position_embeddings: Size
    """The length that YaRN extends it to, for an export to state. Longer rows are not refused."""
    beta_fast: Positive
    """YaRN keeps the waves that turn at least so often in the original length."""
    beta_slow: Positive
    """It stretches those that turn at most so often, and blends the ones between."""
    rope_truncate: bool
    """Widen YaRN's blend to whole pairs of elements."""
    rope_interleave: bool
    """YaRN rotates neighbouring elements, and not the two halves of a head."""
    rope_attention_scaling: bool
    """YaRN multiplies the rotated queries and keys by 1 + 0.1 ln(rope_factor)."""
    rope_attention_factor: Positive | None
    """YaRN multiplies them by this instead."""
    rope_min_timescale: Positive
    """The shortest rotary timescale."""
    rope_max_timescale: Positive
    """The longest rotary timescale (theta)."""
    attention_type: Literal["global", "local_sliding", "mla"]
    """local_sliding limits every layer to sliding_window_size. mla is deepseek's."""
    sliding_window_size: Count
    """Tokens that a query sees, itself included."""

    @property
    def heads(self) -> int:
        """The query heads, after global_parameter_scale."""
        return self.base_num_query_heads * self._multipliers()[0]

    @property
    def kv_heads(self) -> int:
        """The key-value heads, after global_parameter_scale."""
        return self.base_num_kv_heads * self._multipliers()[0]

    @property
    def mlp_width(self) -> int:
        """The width of the MLP, after global_parameter_scale."""
        return self.base_mlp_dim * self._multipliers()[0]

    @property
    def width(self) -> int:
        """The width of the model, after global_parameter_scale."""
        return self.base_emb_dim * self._multipliers()[1]

    @property
    def layers(self) -> int:
        """The number of blocks, after global_parameter_scale."""
        blocks = _BLOCKS_IN_A_LAYER.get(self.decoder_block, 1)
        return blocks * self.base_num_decoder_layers * self._multipliers()[2]

    def conflicts(self) -> Iterator[str]:
        """Yields a message for each reason why no family could build these keys."""
        heads = f"base_num_query_heads={self.base_num_query_heads}"
        kv_heads = f"base_num_kv_heads={self.base_num_kv_heads}"
        if self.global_parameter_scale.bit_count() != 1:
            yield f"global_parameter_scale={self.global_parameter_scale} is not a power of two"
        if self.heads % self.kv_heads:
            yield f"{kv_heads} must divide {heads}"
        elif self.fused_qkv and self.heads != self.kv_heads:
            yield f"fused_qkv needs {kv_heads} to equal {heads}; or set fused_qkv=False"
        yield from self._rope_conflicts()
        if self.attention_type == "local_sliding":  # Otherwise the family decides.
            yield from self.window_conflicts()

    def window_conflicts(self) -> Iterator[str]:
        """Yields a message unless the keys give a window to every layer, or to none."""
        if (self.attention_type == "local_sliding") != (self.sliding_window_size > 0):
            yield (
                f"attention_type={self.attention_type} with "
                f"sliding_window_size={self.sliding_window_size}: a window needs both "
                "attention_type=local_sliding and a positive size"
            )

    def _rope_conflicts(self) -> Iterator[str]:
        if self.rope_scaling and self.rope_type != "default":
            yield f"rope_type={self.rope_type} has its own scaling; remove rope_scaling"
        elif self.rope_scaling and self.rope_linear_scaling_factor != 1:
            yield (
                f"rope_scaling={self.rope_scaling} and rope_linear_scaling_factor="
                f"{self.rope_linear_scaling_factor} both stretch the wavelengths; remove one"
            )
        if self.rope_low_freq_factor >= self.rope_high_freq_factor:
            yield (
                f"rope_low_freq_factor={self.rope_low_freq_factor} must be below "
                f"rope_high_freq_factor={self.rope_high_freq_factor}"
            )
        if self.rope_type == "yarn" and self.rope_max_timescale <= 1:
            yield f"rope_type=yarn needs rope_max_timescale above 1, not {self.rope_max_timescale}"

    def _multipliers(self) -> tuple[int, ...]:
        """Returns the multipliers of the heads and the MLP, of the width, and of the depth.

        Each doubling of global_parameter_scale doubles the next of the three, in turn.
        """
        doublings = self.global_parameter_scale.bit_length() - 1
        return tuple(2 ** ((doublings + turn) // 3) for turn in (2, 1, 0))


class Architecture(CommonKeys):
    """Architecture (recorded in our checkpoints)"""

    # A family lists those of the keys below that it reads. It is refused the others.
    layer_types: list[Literal["sliding_attention", "full_attention", "linear_attention"]]
    """Each block's mixer: with the window, without it, or a delta net. Empty: the family's way."""
    inhomogeneous_layer_cycle_interval: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """Blocks in a turn of the scan; in gpt_oss, 1 finds them. A hybrid's last has attention."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)]
    """The share of a head, at its start, that is rotated in a hybrid's attention."""
    gdn_num_key_heads: Heads
    """Heads of the queries and keys, in a gated delta net. They must divide the value heads."""
    gdn_num_value_heads: Heads
    """Its value heads, of which each has a state."""
    gdn_key_head_dim: Width
    """The size of one of its queries or keys."""
    gdn_value_head_dim: Width
    """The size of one of its values."""
    gdn_conv_kernel_dim: Annotated[int, Field(gt=0, le=MAX_TAPS)]
    """Tokens that its convolution sees: a token, and its nearest ancestors."""
    gdn_conv_activation: Activation
    """What follows that convolution."""
    use_qk_norm_in_gdn: bool
    """Give its queries and keys a length of 1."""
    gdn_split_projections: bool
    """In qwen3_5, four matrices make its inputs, as in transformers. MaxText has two."""
    local_rope_max_timescale: Annotated[float, Field(ge=-1)]
    """The theta of Gemma's layers with a window; -1 for rope_max_timescale."""
    scale_local_rope: bool | None
    """Stretch their wavelengths too, in gemma3. Empty: unless rope_type is default."""
    query_pre_attn_scalar: Annotated[int, Field(ge=-1, lt=2**31)]
    """Gemma divides its scores by the root of this. 0 means head_dim, and -1 width / heads."""
    attn_logits_soft_cap: Amount
    """A score s of attention becomes cap * tanh(s / cap); 0 for no cap."""
    final_logits_soft_cap: Amount
    """The same, for the logits."""
    qkvo_bias: bool
    """Biases on all four projections: transformers' attention_bias in Llama, Qwen3 and Granite."""
    attention_sink: bool
    """Each head has one more, learned, score, which takes a share of the softmax."""
    use_post_attn_norm: bool
    """Normalise the output of attention, before it is added."""
    use_post_ffw_norm: bool
    """The same, for the MLP."""
    scale_embedding: bool
    """Multiply Gemma's embedding by the root of the width. MaxText keeps that in the table."""
    norm_adds_one: bool
    """Gemma's norms multiply by 1 + scale. MaxText keeps that 1 in the scale."""
    mlp_activations_limit: Annotated[float, Field(ge=-1)]
    """The bound on the projections inside gpt_oss's experts."""
    swiglu_alpha: Positive
    """Their gate g becomes g * sigmoid(swiglu_alpha * g)."""
    num_experts: ExpertCount
    """Experts in each mixture."""
    num_experts_per_tok: ExpertCount
    """How many of them each token takes."""
    base_moe_mlp_dim: Annotated[int, Field(ge=-1, le=2**20)]
    """Width of an expert, for Qwen's mixtures and deepseek. The others take base_mlp_dim."""
    renormalize_routing: bool | None
    """Divide the chosen experts' scores by their sum. Empty: as MaxText does for the family."""
    norm_topk_prob: bool
    """True divides by that sum, whatever renormalize_routing says. False changes nothing."""
    mlp_only_layers: list[Annotated[int, Field(ge=0, lt=MAX_LAYERS)]]
    """In qwen3_moe and qwen3_next, the layers, from 0, with an MLP of base_mlp_dim instead."""
    routed_bias: bool
    """The router has a bias. In deepseek it only steers the choice, and has no gradient."""
    mlp_bias: bool
    """The experts' projections have biases."""
    routed_score_func: Literal["", "sigmoid", "softmax"]
    """What turns the router's logits into scores, in deepseek."""
    routed_scaling_factor: Positive
    """Multiplies the weights of the chosen experts."""
    n_routing_groups: SizeOrAuto
    """The experts form so many consecutive groups; -1 for none."""
    topk_routing_group: SizeOrAuto
    """A token takes its experts from the best so many groups."""
    shared_experts: Annotated[int, Field(ge=0, le=MAX_EXPERTS)]
    """Every token also takes an MLP as wide as so many experts. A hybrid always has one."""
    shared_expert_dim: Annotated[SizeOrAuto, Field(le=2**20)]
    """The width of a hybrid's shared expert; -1 for that of the others."""
    first_num_dense_layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)]
    """So many layers, at the start, have an MLP of base_mlp_dim and no experts."""
    q_lora_rank: Annotated[int, Field(ge=0, le=2**20)]
    """In latent attention, the width of the queries' latent; 0 for none."""
    kv_lora_rank: Width
    """The width of the latent of the keys and values."""
    qk_nope_head_dim: Width
    """The part of a query or key that is not rotated. head_dim does not act in latent attention."""
    qk_rope_head_dim: Width
    """The part that is."""
    v_head_dim: Width
    """The size of a value."""
    mscale: Amount
    """In a model that YaRN extends, their scores gain (1 + 0.1 mscale ln rope_factor)^2."""
    latent_norm_epsilon: Positive | None
    """Of the latents' norms. Empty means normalization_layer_epsilon."""
    embedding_multiplier: Positive
    """In Granite, multiplies each token's embedding."""
    attention_multiplier: Positive | None
    """In Granite, multiplies the scores of attention. Empty means 1 / sqrt(head_dim)."""
    residual_multiplier: Positive
    """In Granite, multiplies what each layer adds to its input."""
    logits_scaling: Positive
    """In Granite, divides the logits."""

    @property
    def layers(self) -> int:
        return len(self.layer_types) or super().layers

    @property
    def expert_width(self) -> int:
        """base_moe_mlp_dim, after global_parameter_scale."""
        return self.base_moe_mlp_dim * self._multipliers()[0]

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        # The last of MaxText's layers may lack some of its blocks.
        if not 0 <= super().layers - self.layers < _BLOCKS_IN_A_LAYER.get(self.decoder_block, 1):
            yield (
                f"layer_types has {self.layers} entries, and base_num_decoder_layers="
                f"{self.base_num_decoder_layers} makes {super().layers} blocks; give one for each"
            )
        if self.rope_type == "yarn" and 0 < (theta := self.local_rope_max_timescale) <= 1:
            yield f"rope_type=yarn needs local_rope_max_timescale above 1, not {theta}"
        if self.num_experts_per_tok > self.num_experts:
            yield (
                f"num_experts_per_tok={self.num_experts_per_tok} is more than "
                f"num_experts={self.num_experts}"
            )


FAMILY_KEYS = [key for key in Architecture.model_fields if key not in CommonKeys.model_fields]


def uneven_value_heads(heads: int, shards: int) -> Iterator[str]:
    """Yields a message unless the shards of tensor and context divide a delta net's heads."""
    if heads % shards:
        yield (
            f"tensor and context parallelism make {shards} shards together, which do not divide "
            f"gdn_num_value_heads={heads}. A delta net's heads are split over both, so lower "
            "ici_tensor_parallelism or ici_context_parallelism"
        )
