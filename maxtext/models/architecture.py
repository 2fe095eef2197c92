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
    """The number of tokens in the embedding table. It must be at least the tokenizer's size."""
    base_emb_dim: Width
    """The width of the model (its hidden size)."""
    base_mlp_dim: Width
    """The width of the MLP (its intermediate size)."""
    base_num_decoder_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """The number of decoder layers. In gemma2, it counts pairs of layers."""
    base_num_query_heads: Heads
    """The number of query heads in attention."""
    base_num_kv_heads: Heads
    """The number of key-value heads. It must divide the number of query heads."""
    head_dim: Width
    """The size of each attention head."""
    global_parameter_scale: Annotated[int, Field(gt=0, le=2**16)]
    """Scales the model up by a power of two. Each doubling doubles the next of these, in turn: the
    head counts and MLP widths, the model's width, and the number of layers."""
    mlp_activations: Annotated[list[Activation], Field(min_length=1)]
    """The MLP's activations. Each gets its own input projection, and their results are multiplied,
    so [silu,linear] is SwiGLU. gelu is the tanh approximation."""
    normalization_layer_epsilon: Positive
    """The epsilon that each norm adds to the mean square."""
    logits_via_embedding: bool
    """Tie the output layer's weights to the embedding."""
    normalize_embedding_logits: bool
    """With logits_via_embedding, divide the logits by the square root of the model's width."""
    tied_head_dtype: Literal["", Dtype]
    """With logits_via_embedding, round the embedding table to this dtype when computing logits.
    Empty means the dtype of that computation. MaxText always rounds to bfloat16."""
    fused_qkv: bool
    """Use one weight matrix for the queries, keys and values. It needs as many key-value heads as
    query heads."""
    use_qk_norm: bool
    """Normalise each query and key before the rotary embedding (RoPE) is applied."""
    attention_bias: bool
    """Add biases to the query, key and value projections in qwen2. In Gemma and gpt_oss, the output
    projection gets a bias too. In deepseek, the compressing projections and the output projection
    get one. For Llama, Qwen3 and Granite, use qkvo_bias."""
    fold_query_scale: bool | None
    """Treat attention's scale of 1 / sqrt(head_dim) as part of the query weights, and do not apply
    it to the scores. null follows what MaxText does for the model family."""
    trainable_position_size: Annotated[int, Field(ge=-1, le=2**24)]
    """The number of positions that get a learned position embedding. -1 means none."""
    rope_type: Literal["default", "llama3.1", "yarn"]
    """The kind of rotary embedding (RoPE). default pairs each element in the first half of a head
    with one in the second half. llama3.1 pairs neighbouring elements. With yarn, rope_interleave
    chooses the pairs."""
    rope_use_scale: bool
    """With rope_type=llama3.1, apply Llama 3's RoPE scaling, which stretches the long
    wavelengths."""
    rope_scaling: Literal["", "linear", "llama3"]
    """The RoPE scaling for rope_type=default. linear stretches all wavelengths, and llama3
    stretches only the long ones. Empty means none."""
    rope_scaling_factor: Positive
    """The factor by which rope_scaling or rope_use_scale stretches RoPE's wavelengths."""
    rope_original_length: Size
    """For Llama 3's RoPE scaling: the context length that the model was trained on before
    scaling."""
    rope_low_freq_factor: Positive
    """Llama 3's RoPE scaling fully stretches the wavelengths above rope_original_length divided by
    this."""
    rope_high_freq_factor: Positive
    """Llama 3's RoPE scaling keeps the wavelengths below rope_original_length divided by this.
    Between this limit and that of rope_low_freq_factor, they are partly stretched."""
    rope_linear_scaling_factor: Positive
    """With rope_type=default, stretch all of RoPE's wavelengths by this factor, as
    rope_scaling=linear does."""
    rope_factor: Positive
    """The factor by which YaRN stretches RoPE's long wavelengths."""
    original_max_position_embeddings: Size
    """The context length that the model was trained on before YaRN extended it."""
    max_position_embeddings: Size
    """The context length that YaRN extends the model to. An export records it, but longer rows are
    not refused."""
    beta_fast: Positive
    """YaRN keeps the wavelengths below original_max_position_embeddings divided by this."""
    beta_slow: Positive
    """YaRN fully stretches the wavelengths above original_max_position_embeddings divided by this.
    Between this limit and that of beta_fast, they are partly stretched."""
    rope_truncate: bool
    """Round the range that YaRN partly stretches outwards, to whole pairs of a head's elements."""
    rope_interleave: bool
    """With rope_type=yarn, pair neighbouring elements of a head, and not its two halves."""
    rope_attention_scaling: bool
    """With rope_type=yarn, multiply the rotated queries and keys by 1 + 0.1 ln(rope_factor)."""
    rope_attention_factor: Positive | None
    """With rope_type=yarn, multiply the rotated queries and keys by this. It overrides
    rope_attention_scaling, unless it is null."""
    rope_min_timescale: Positive
    """The shortest timescale of the rotary embedding (RoPE)."""
    rope_max_timescale: Positive
    """The longest timescale of the rotary embedding, which transformers calls rope_theta."""
    attention_type: Literal["global", "local_sliding", "mla"]
    """The kind of attention. local_sliding limits every layer to sliding_window_size. mla is the
    multi-head latent attention of deepseek."""
    sliding_window_size: Count
    """How many tokens a query sees in a sliding window, including itself. 0 means no window."""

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
    """The kind of attention in each layer: sliding_attention, full_attention or linear_attention (a
    gated delta net). Empty means the model family's usual pattern."""
    inhomogeneous_layer_cycle_interval: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """The length of the repeating pattern of layers, which is one iteration of the scan over
    layers. In Qwen3-Next and Qwen3.5, the pattern's last layer has full attention, and the others
    are delta nets. In gpt_oss, 1 finds the pattern automatically."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)]
    """In Qwen3-Next and Qwen3.5, the share of each attention head that RoPE rotates, counted from
    the head's first element."""
    gdn_num_key_heads: Heads
    """The number of query and key heads in a gated delta net (linear attention). It must divide
    gdn_num_value_heads."""
    gdn_num_value_heads: Heads
    """The number of value heads in a gated delta net. Each has its own recurrent state."""
    gdn_key_head_dim: Width
    """The size of each query and key head in a gated delta net."""
    gdn_value_head_dim: Width
    """The size of each value head in a gated delta net."""
    gdn_conv_kernel_dim: Annotated[int, Field(gt=0, le=MAX_TAPS)]
    """How many tokens a gated delta net's convolution sees: the current token, and those just
    before it in its sequence."""
    gdn_conv_activation: Activation
    """The activation after a gated delta net's convolution."""
    use_qk_norm_in_gdn: bool
    """Normalise a gated delta net's queries and keys to a length of 1."""
    gdn_split_projections: bool
    """In qwen3_5, give each gated delta net four input projections, as transformers does. False
    gives it two, as MaxText does."""
    local_rope_max_timescale: Annotated[float, Field(ge=-1)]
    """The RoPE theta of Gemma's sliding-window layers. -1 means rope_max_timescale."""
    scale_local_rope: bool | None
    """In gemma3, apply RoPE scaling to the sliding-window layers too. null means True, unless
    rope_type is default."""
    query_pre_attn_scalar: Annotated[int, Field(ge=-1, lt=2**31)]
    """Gemma divides its attention scores by the square root of this. 0 means head_dim, and -1 means
    base_emb_dim / base_num_query_heads."""
    attn_logits_soft_cap: Amount
    """A soft cap on attention scores: a score s becomes cap * tanh(s / cap). 0 means no cap."""
    final_logits_soft_cap: Amount
    """A soft cap on the output logits: a logit x becomes cap * tanh(x / cap). 0 means no cap."""
    qkvo_bias: bool
    """Add biases to the query, key, value and output projections. For Llama, Qwen3 and Granite,
    transformers calls this attention_bias."""
    attention_sink: bool
    """Give each attention head a sink: one extra, learned score that takes a share of the
    softmax."""
    use_post_attn_norm: bool
    """Normalise attention's output before it is added to the residual stream."""
    use_post_ffw_norm: bool
    """Normalise the MLP's output before it is added to the residual stream."""
    scale_embedding: bool
    """In Gemma, multiply the embeddings by the square root of the model's width. MaxText stores
    that factor in the embedding table instead."""
    norm_adds_one: bool
    """In Gemma, each norm multiplies by 1 + scale, and not by scale. MaxText stores that 1 in the
    scale instead."""
    mlp_activations_limit: Annotated[float, Field(ge=-1)]
    """In gpt_oss's experts, clip the gate projection to at most this, and the up projection to plus
    or minus this."""
    swiglu_alpha: Positive
    """In gpt_oss's experts, the gate g becomes g * sigmoid(swiglu_alpha * g)."""
    num_experts: ExpertCount
    """The number of experts in each mixture-of-experts (MoE) layer."""
    num_experts_per_tok: ExpertCount
    """How many experts each token is routed to."""
    base_moe_mlp_dim: Annotated[int, Field(ge=-1, le=2**20)]
    """The width of each expert in Qwen's MoE models and in deepseek. The other families use
    base_mlp_dim."""
    renormalize_routing: bool | None
    """Divide the router's scores for a token's chosen experts by their sum. null follows what
    MaxText does for the model family."""
    norm_topk_prob: bool
    """True divides the chosen experts' scores by their sum, whatever renormalize_routing says.
    False leaves the choice to renormalize_routing."""
    mlp_only_layers: list[Annotated[int, Field(ge=0, lt=MAX_LAYERS)]]
    """In qwen3_moe and qwen3_next, the layers that have a dense MLP of width base_mlp_dim in place
    of experts. Layers are counted from 0."""
    routed_bias: bool
    """Give the router a bias. In deepseek, the bias only affects which experts are chosen, and has
    no gradient."""
    mlp_bias: bool
    """Add biases to the experts' projections."""
    routed_score_func: Literal["", "sigmoid", "softmax"]
    """In deepseek, the function that turns the router's logits into scores."""
    routed_scaling_factor: Positive
    """In deepseek, multiply the routing weights of the chosen experts by this."""
    n_routing_groups: SizeOrAuto
    """In deepseek, divide the experts into this many consecutive groups for routing. -1 means no
    groups."""
    topk_routing_group: SizeOrAuto
    """With n_routing_groups, choose each token's experts from only this many of the best-scoring
    groups. -1 means no groups."""
    shared_experts: Annotated[int, Field(ge=0, le=MAX_EXPERTS)]
    """The number of shared experts, which every token uses. They form one MLP of their combined
    width. The MoE models of Qwen3-Next and Qwen3.5 always have one."""
    shared_expert_dim: Annotated[SizeOrAuto, Field(le=2**20)]
    """The width of the shared expert in Qwen3-Next and Qwen3.5. -1 means the width of the routed
    experts."""
    first_num_dense_layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)]
    """In deepseek, how many of the first layers have a dense MLP of width base_mlp_dim in place of
    experts."""
    q_lora_rank: Annotated[int, Field(ge=0, le=2**20)]
    """In latent attention (MLA), the width to which the queries are compressed. 0 means that they
    are not compressed."""
    kv_lora_rank: Width
    """In latent attention, the width to which the keys and values are compressed."""
    qk_nope_head_dim: Width
    """In latent attention, the size of the part of each query and key head that RoPE does not
    rotate. head_dim has no effect in latent attention."""
    qk_rope_head_dim: Width
    """In latent attention, the size of the part of each query and key head that RoPE rotates."""
    v_head_dim: Width
    """In latent attention, the size of each value head."""
    mscale: Amount
    """In latent attention, multiply the scores by (1 + 0.1 mscale ln(rope_factor))^2. It applies
    only if max_position_embeddings is above original_max_position_embeddings."""
    latent_norm_epsilon: Positive | None
    """In latent attention, the epsilon of the norms of the compressed queries, keys and values.
    null means normalization_layer_epsilon."""
    embedding_multiplier: Positive
    """In Granite, multiply each token's embedding by this."""
    attention_multiplier: Positive | None
    """In Granite, multiply the attention scores by this. null means 1 / sqrt(head_dim)."""
    residual_multiplier: Positive
    """In Granite, multiply the output of each attention and MLP by this, before it is added to the
    residual stream."""
    logits_scaling: Positive
    """In Granite, divide the output logits by this."""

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
