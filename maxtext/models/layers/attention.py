"""Softmax attention, with grouped heads, RoPE, a sliding window, a cap on scores and sinks."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext.errors import UserError
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import cpu_kv_cache, kv_cache, rope
from maxtext.models.layers.base import Context, LayerOptions, MixerConfig, RowLosses
from maxtext.models.layers.cpu_kv_cache import CpuKeyValueCache
from maxtext.models.layers.dense import Dense, Dimensions, apply_each
from maxtext.models.layers.kv_cache import KeyValueCache
from maxtext.models.layers.norm import Norm, NormConfig
from maxtext.models.layers.paging import CacheSize, Forks
from maxtext.models.layers.rope import RopeConfig
from maxtext.models.weights import Role, Weight
from maxtext.parallel import axes
from maxtext.parallel.attention import sharded_attention
from maxtext_kernels import masks
from maxtext_kernels.limits import Problem
from maxtext_kernels.operands import Masking, Options

Cache = KeyValueCache | CpuKeyValueCache


@dataclasses.dataclass(frozen=True)
class AttentionConfig(MixerConfig):
    """The settings of an attention layer.

    Attributes:
      heads: The number of query heads.
      kv_heads: The number of key-value heads, which divides `heads`.
      head_size: The size of each head.
      rope: The rotary embedding; None for none.
      window: The sliding window: how many tokens a query sees, itself included. 0 for no limit.
      fused_qkv: Whether one matmul makes the queries, keys and values.
      qk_norm: The norm of each query and key, before it is rotated; None for none.
      qkv_bias: Whether the projections to queries, keys and values have biases.
      out_bias: Whether the output projection has a bias.
      folded_scale: Whether the query kernel includes `scale`, so that it is not applied again.
      scale: The factor on the dot product of a query and a key. None for 1 / sqrt(head_size).
      soft_cap: If not 0, each score s becomes soft_cap * tanh(s / soft_cap).
      sinks: Whether each head has an attention sink: one more learned score, which takes a share of
        the softmax and has no value. It is neither scaled nor capped.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: RopeConfig | None = None
    window: int = 0
    fused_qkv: bool = False
    qk_norm: NormConfig | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    folded_scale: bool = False
    scale: float | None = None
    soft_cap: float = 0.0
    sinks: bool = False

    @property
    def score_scale(self) -> float:
        """The scale of the scores, whether it is folded or applied at run time."""
        return self.head_size**-0.5 if self.scale is None else self.scale

    def has_window(self, length: int) -> bool:
        """Returns whether the window can hide anything in a row of this length."""
        return 0 < self.window < length

    def build(self, width: int, options: LayerOptions) -> "Attention":
        return Attention(self, width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        """Counts as MaxText does: a token sees half of its row, whatever the mask or the window."""
        projections = 2 * width * self.head_size * (self.heads + self.kv_heads)
        return projections + length * self.heads * self.head_size

    def cache_shapes(self, width: int, options: LayerOptions, size: CacheSize, dtype: str) -> Cache:
        group, backend = self.heads // self.kv_heads, options.attention_backend
        in_cpp = cpu_kv_cache.can_run(group, self.head_size, backend)
        kind = CpuKeyValueCache if in_cpp else KeyValueCache
        return kind.shapes(size, self.kv_heads, self.head_size, dtype)

    def fork(self, cache: Cache, forks: Forks) -> Cache:
        return jax.tree.map(lambda pool: kv_cache.copy_pages(pool, forks), cache)

    def prepare(self, context: Context) -> Context:
        """Applies the sliding window to the mask, and computes the rotary tables."""
        if context.place is None and self.has_window(context.mask.shape[1]):
            # Do not split the mask along its length: the attention op needs whole rows of it.
            mask, depths = (
                axes.constrain(x, "batch", None) for x in (context.mask, context.positions)
            )
            mask = masks.window(mask, self.window, None if context.is_causal else depths)
            context = dataclasses.replace(context, mask=mask)
        if self.rope:
            rotation = rope.rotation(self.rope, self.head_size, context.positions)
            context = dataclasses.replace(context, prepared=rotation)
        return context

    def attention_problem(self, rows: int, length: int, dtype: str, is_causal: bool) -> Problem:
        has_window = self.has_window(length)
        return Problem(
            *(rows, length, length, self.head_size, dtype),
            is_causal=is_causal and not has_window and not self.sinks,  # cuDNN has neither.
            has_cap=bool(self.soft_cap),
            has_depths=has_window and not is_causal,
        )

    def check_mesh(self) -> None:
        require_heads_to_divide(self.heads)


def require_heads_to_divide(heads: int) -> None:
    """Raises UserError unless the current mesh can split so many query heads."""
    if heads % (shards := axes.size("tensor")):
        raise UserError(
            f"ici_tensor_parallelism and dcn_tensor_parallelism make {shards} shards, which do "
            f"not divide the {heads} query heads; lower them, or change "
            "base_num_query_heads"
        )


class Attention(nnx.Module):
    """Projects x to queries, keys and values, attends, and projects back."""

    def __init__(self, config: AttentionConfig, width: int, options: LayerOptions) -> None:
        self.config, self.backend = config, options.attention_backend
        scale = 1.0 if config.folded_scale else config.score_scale
        self.kernel_options = Options(scale, options.tpu_tiles, config.soft_cap)
        embed: Dimensions = {"embed": width}
        heads: Dimensions = {"heads": config.heads, "head_size": config.head_size}
        kv_heads: Dimensions = {"heads": config.kv_heads, "head_size": config.head_size}
        if config.fused_qkv:
            self.qkv_proj = Dense(embed, {None: 3, **heads}, options, bias=config.qkv_bias)
        else:
            gain = config.score_scale if config.folded_scale else 1.0
            self.query = Dense(embed, heads, options, bias=config.qkv_bias, gain=gain)
            self.key = Dense(embed, kv_heads, options, bias=config.qkv_bias)
            self.value = Dense(embed, kv_heads, options, bias=config.qkv_bias)
        if config.qk_norm:
            self.query_norm = Norm(config.head_size, config.qk_norm)
            self.key_norm = Norm(config.head_size, config.qk_norm)
        if config.sinks:
            self.sinks = nnx.Param(Weight((config.heads,), (None,), Role.BIAS))
        self.out = Dense(heads, embed, options, bias=config.out_bias)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        q, k, v, projected = self._project(x, context)
        y = sharded_attention(
            q, k, v, self._masking(context), self.kernel_options, self.backend, sinks=self._sinks()
        )
        return checkpoint_name(self._output(y, projected), "out_proj"), {}

    def decode(
        self, x: jax.Array, context: Context, cache: Cache, layer: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Writes the keys and values of x into the cache, and attends to each token's row."""
        assert context.place is not None
        *heads, projected = self._project(x, context)
        q, k, v = (y.reshape(-1, *y.shape[2:]) for y in heads)
        rule = kv_cache.Rule(self.kernel_options, self.backend, self.config.window, self._sinks())
        y, cache = cache.attend(layer, q, k, v, context.place, rule)
        return self._output(y.reshape(*x.shape[:2], *y.shape[1:]), projected), cache

    def _queries(self, projected: jax.Array) -> jax.Array:
        """Returns the queries from their projection's output. A subclass may have a gate in it."""
        return projected

    def _output(self, y: jax.Array, projected: jax.Array) -> jax.Array:
        """Applies the output projection. `projected`, as in `_queries`, is for such a subclass."""
        return self.out(y)

    def _masking(self, context: Context) -> Masking:
        if not self.config.has_window(context.mask.shape[1]):
            return Masking(context.mask, is_causal=context.is_causal)
        if context.is_causal:  # Without branches, the mask from `prepare` is the whole window.
            return Masking(context.mask)
        return Masking(context.mask, depths=context.positions, window=self.config.window)

    def _sinks(self) -> jax.Array | None:
        return self.sinks[...].astype(jnp.float32) if self.config.sinks else None

    def _project(self, x: jax.Array, context: Context) -> tuple[jax.Array, ...]:
        """Returns q [B, T, H, D], k and v [B, T, K, D], and the output of q's projection."""
        if self.config.fused_qkv:
            projections = jnp.unstack(checkpoint_name(self.qkv_proj(x), "qkv_proj"), axis=2)
        else:
            projections = tuple(apply_each([self.query, self.key, self.value], x))
        projected, k, v = (
            checkpoint_name(axes.constrain(y, "batch", "length", "heads", None), name)
            for y, name in zip(projections, ("query_proj", "key_proj", "value_proj"), strict=True)
        )
        q = self._queries(projected)
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.config.rope:
            rotate = context.prepared
            q, k = rotate(q), rotate(k)
        return q, k, v, projected
