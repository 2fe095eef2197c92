"""The model's configs, from the flat keys."""

import logging
import math

import jax

from maxtext.configs import schema
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.models.config import (
    AttentionConfig,
    BlockConfig,
    DenseConfig,
    HeadConfig,
    ModelConfig,
    NormConfig,
    RopeConfig,
)
from maxtext.models.families import FAMILIES
from maxtext.parallel import matmul
from maxtext_kernels import limits, selection
from maxtext_kernels.target import current_target

_MAX_UNROLLED = 16
_AUTOMATIC = ("autoselected", "flash", "cudnn_flash_te")
log = logging.getLogger(__name__)


def model_config(c: Config, one_chain_a_row: bool = False) -> ModelConfig:
    _check(c)
    family = FAMILIES[c.decoder_block]
    # Each doubling of global_parameter_scale doubles the heads and the MLP, then the width, then
    # the depth, in turn.
    doublings = c.global_parameter_scale.bit_length() - 1
    heads, width, depth = (2 ** ((doublings + turn) // 3) for turn in (2, 1, 0))
    rope = RopeConfig(
        c.rope_min_timescale,
        c.rope_max_timescale,
        interleaved=c.rope_type == "llama3.1",
        scaling="llama3" if c.rope_type == "llama3.1" and c.rope_use_scale else c.rope_scaling,
        factor=c.rope_scaling_factor,
        original_length=c.rope_original_length,
    )
    backend = attention_backend(c, one_chain_a_row)
    attention = AttentionConfig(
        heads=c.base_num_query_heads * heads,
        kv_heads=c.base_num_kv_heads * heads,
        head_size=c.head_dim,
        fused_qkv=c.fused_qkv,
        qk_norm=c.use_qk_norm,
        qkv_bias=c.attention_bias,
        folded_scale=_folds_scale(c),
        rope=rope if family.rotary else None,
        # Scoring and generating have other shapes, so an automatic choice is made for each call.
        backend="auto" if c.attention in _AUTOMATIC and backend != "cudnn" else backend,
    )
    block = BlockConfig(
        family=family,
        width=c.base_emb_dim * width,
        mlp_width=c.base_mlp_dim * heads,
        activations=tuple(c.mlp_activations),
        attention=attention,
        norm=NormConfig(family.layer_norm, c.normalization_layer_epsilon),
        dense=DenseConfig(family.biases, c.quantization, *_lora(c)),
    )
    head_dtype = "float32" if c.logits_dot_in_fp32 else c.dtype
    head = HeadConfig(
        tied=c.logits_via_embedding,
        normalize=c.logits_via_embedding and c.normalize_embedding_logits,
        dtype=head_dtype,
        rounding=c.tied_head_dtype if c.logits_via_embedding and c.tied_head_dtype else head_dtype,
    )
    layers = c.base_num_decoder_layers * depth
    # On a CPU, XLA copies all that a scan saves for the backward pass. Without remat that is a
    # sixth of the step, and worth the longer compilation of an unrolled scan.
    unrolled = c.remat_policy == "none" and layers <= _MAX_UNROLLED and matmul.on_single_cpu()
    return ModelConfig(
        block=block,
        head=head,
        layers=layers,
        vocab_size=c.vocab_size,
        learned_positions=max(0, c.trainable_position_size),
        one_hot_lookup=c.use_iota_embed,
        window=c.sliding_window_size,
        dropout_rate=c.dropout_rate if c.enable_dropout else 0.0,
        dtype=c.dtype,
        weight_dtype=c.weight_dtype,
        scan_layers=c.scan_layers,
        unroll=layers if unrolled else 1,
        remat_policy=c.remat_policy,
        linen=not (c.enable_nnx and c.pure_nnx and c.pure_nnx_decoder),
    )


def _folds_scale(c: Config) -> bool:
    given = c.fold_query_scale
    return FAMILIES[c.decoder_block].folded_query_scale if given is None else given


def _lora(c: Config) -> tuple[int, float]:
    """The rank and the scale."""
    enabled, rank, alpha = (getattr(c, key) for key in schema.Lora.model_fields)
    if enabled and not rank:
        raise UserError("lora.enable_lora=True needs a lora.lora_rank, such as 16")
    if (rank or alpha) and not enabled:
        log.warning("lora.lora_rank and lora.lora_alpha do not act without lora.enable_lora=True")
    return (rank, (alpha or rank) / rank) if enabled else (0, 0.0)


def attention_backend(c: Config, one_chain_a_row: bool) -> str:
    """The one that training takes on the current mesh."""
    if c.attention == "dot_product":
        return "reference"
    shape = jax.sharding.get_abstract_mesh().shape
    pieces, length = shape.get("context", 1), c.max_target_length
    rows = math.ceil(c.per_device_batch_size * shape.get("tensor", 1) * pieces)
    is_causal = one_chain_a_row and not c.sliding_window_size and pieces == 1
    problem = limits.Problem(rows, length, length, c.head_dim, c.dtype, is_causal)
    if c.attention in _AUTOMATIC:
        return selection.choose(problem, current_target())
    if cause := limits.obstacle(c.attention, problem, current_target()):
        raise UserError(f"attention={c.attention} {cause}; set attention=autoselected")
    return c.attention


def _check(c: Config) -> None:
    family = FAMILIES[c.decoder_block]
    heads = f"base_num_query_heads={c.base_num_query_heads}"
    kv_heads = f"base_num_kv_heads={c.base_num_kv_heads}"
    if c.global_parameter_scale.bit_count() != 1:
        raise UserError(f"global_parameter_scale={c.global_parameter_scale} is not a power of two")
    if c.base_num_query_heads % c.base_num_kv_heads:
        raise UserError(f"{kv_heads} must divide {heads}")
    if c.fused_qkv and c.base_num_query_heads != c.base_num_kv_heads:
        raise UserError(f"fused_qkv needs {kv_heads} to equal {heads}")
    if c.fused_qkv and _folds_scale(c):
        raise UserError(f"fused_qkv is not supported with decoder_block={c.decoder_block}")
    if c.attention_bias and c.decoder_block != "qwen2":
        raise UserError(f"attention_bias is for decoder_block=qwen2, not {c.decoder_block}")
    if c.rope_scaling and c.rope_type != "default":
        raise UserError(f"rope_type={c.rope_type} has its own scaling; remove rope_scaling")
    if family.rotary and c.head_dim % 2:
        raise UserError(f"head_dim={c.head_dim} must be even, as its elements rotate in pairs")
    if (c.attention_type == "local_sliding") != (c.sliding_window_size > 0):
        raise UserError(
            f"attention_type={c.attention_type} with sliding_window_size={c.sliding_window_size}: "
            "a window needs both attention_type=local_sliding and a positive size"
        )
    if 0 < c.trainable_position_size < c.max_target_length:
        raise UserError(
            f"max_target_length={c.max_target_length} is more than the model's "
            f"trainable_position_size={c.trainable_position_size}; lower it"
        )
