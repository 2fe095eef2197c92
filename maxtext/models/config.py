"""What each layer is told. None of them sees the run's config."""

import dataclasses

from maxtext.models.families import Family


@dataclasses.dataclass(frozen=True)
class DenseConfig:
    bias: bool
    quantization: str  # "", "int8" or "fp8"
    lora_rank: int = 0  # 0: no adapter.
    lora_scale: float = 0.0


@dataclasses.dataclass(frozen=True)
class NormConfig:
    layer_norm: bool
    epsilon: float


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    min_timescale: float
    max_timescale: float
    interleaved: bool  # A pair is elements 2i and 2i + 1; else i and i + D / 2.
    scaling: str  # "", "linear" or "llama3"
    factor: float
    original_length: int


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    fused_qkv: bool
    qk_norm: bool
    qkv_bias: bool
    folded_scale: bool  # 1 / sqrt(D) is in the query kernel, and not applied at run time.
    rope: RopeConfig | None
    backend: str


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    family: Family
    width: int
    mlp_width: int
    activations: tuple[str, ...]
    attention: AttentionConfig
    norm: NormConfig
    dense: DenseConfig


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    tied: bool
    normalize: bool  # Divide the logits by sqrt(E).
    dtype: str  # Of the product.
    rounding: str  # The weights are first rounded to this.


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    block: BlockConfig
    head: HeadConfig
    layers: int
    vocab_size: int
    learned_positions: int  # 0: none.
    one_hot_lookup: bool
    window: int  # 0: none.
    dropout_rate: float
    dtype: str
    weight_dtype: str
    scan_layers: bool
    unroll: int  # Blocks in the body of the scan.
    remat_policy: str
    linen: bool
