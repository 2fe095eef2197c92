"""DeepSeek's multi-head latent attention (MLA), and its cache.

All heads' keys and values are made from one narrow latent for each token. The keys end in a rotated
part, which the heads share. So decoding caches only the latent and that part: 576 numbers for a
token of DeepSeek-V3, where its keys and values are 40,960.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import kv_cache, rope
from maxtext.models.layers.attention import require_heads_to_divide
from maxtext.models.layers.base import Context, LayerOptions, MixerConfig, RowLosses
from maxtext.models.layers.dense import Dense, Dimensions, apply_each
from maxtext.models.layers.norm import Norm, NormConfig
from maxtext.models.layers.paging import PAGE, CacheSize, Chunk, Forks, Step, abstract_pool
from maxtext.models.layers.rope import RopeConfig
from maxtext.parallel import axes
from maxtext.parallel.attention import sharded_attention
from maxtext_kernels.limits import Problem
from maxtext_kernels.operands import Masking, Options


@dataclasses.dataclass(frozen=True)
class LatentAttentionConfig(MixerConfig):
    """A layer of latent attention.

    Attributes:
      heads: of queries, keys and values alike.
      query_rank: the width of the queries' own latent; 0 to make them straight from the input.
      rank: the width of the latent of the keys and values.
      plain_size: the part of a query or key that is not rotated.
      rotated_size: the part that follows it, and is.
      value_size: of a head's value.
      rope: the rotation.
      norm: of both latents.
      scale: of the scores.
      bias: on the projections to the latents, and on the output projection.
    """

    heads: int
    query_rank: int
    rank: int
    plain_size: int
    rotated_size: int
    value_size: int
    rope: RopeConfig
    norm: NormConfig
    scale: float
    bias: bool = False

    @property
    def key_size(self) -> int:
        """The size of a head's query or key."""
        return self.plain_size + self.rotated_size

    def build(self, width: int, options: LayerOptions) -> "LatentAttention":
        return LatentAttention(self, width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        """As MaxText counts: a token sees half of its row, whatever the mask."""
        queries = self.heads * self.key_size
        queries = self.query_rank * (width + queries) if self.query_rank else width * queries
        latent = width * (self.rank + self.rotated_size)
        keys_and_values = self.rank * self.heads * (self.plain_size + self.value_size)
        attention = length / 2 * self.heads * (self.key_size + self.value_size)
        return queries + latent + keys_and_values + attention + self.heads * self.value_size * width

    def cache_shapes(
        self, width: int, options: LayerOptions, size: CacheSize, dtype: str
    ) -> jax.ShapeDtypeStruct:
        """Each token's latent and then its rotated key. All heads read it, so it is not split."""
        shape = size.layers, size.pages, PAGE, 1, self.rank + self.rotated_size
        return abstract_pool(shape, dtype, jax.P())

    def fork(self, cache: jax.Array, forks: Forks) -> jax.Array:
        return kv_cache.copy_pages(cache, forks)

    def prepare(self, context: Context) -> Context:
        """Makes the rotary tables."""
        rotation = rope.rotation(self.rope, self.rotated_size, context.positions)
        return dataclasses.replace(context, prepared=rotation)

    def attention_problem(self, rows: int, length: int, dtype: str, is_causal: bool) -> Problem:
        size = max(self.key_size, self.value_size)
        narrower = self.value_size if self.value_size < size else 0
        return Problem(rows, length, length, size, dtype, is_causal, value_size=narrower)

    def check_mesh(self) -> None:
        require_heads_to_divide(self.heads)


class LatentAttention(nnx.Module):
    """Projects x down to the latents and up to the heads, attends, and projects back."""

    def __init__(self, config: LatentAttentionConfig, width: int, options: LayerOptions) -> None:
        self.config, self.backend = config, options.attention_backend
        self.kernel_options = Options(config.scale, options.tpu_tiles)

        def heads(size: int) -> Dimensions:
            return {"heads": config.heads, "head_size": size}

        # A latent is made as an MLP's hidden layer is, and read as the model's own width is.
        embed: Dimensions = {"embed": width}
        if rank := config.query_rank:
            self.wq_a = Dense(embed, {"mlp": rank}, options, bias=config.bias)
            self.q_norm = Norm(rank, config.norm)
            self.wq_b = Dense({"embed": rank}, heads(config.key_size), options)
        else:
            self.query = Dense(embed, heads(config.key_size), options)
        cached: Dimensions = {"mlp": config.rank + config.rotated_size}
        self.wkv_a = Dense(embed, cached, options, bias=config.bias)
        self.kv_norm = Norm(config.rank, config.norm)
        both = heads(config.plain_size + config.value_size)
        self.wkv_b = Dense({"embed": config.rank}, both, options)
        self.out = Dense(heads(config.value_size), embed, options, bias=config.bias)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        q, latents = self._project(x, context)
        masking = Masking(context.mask, is_causal=context.is_causal)
        return checkpoint_name(self.out(self._attend(q, latents, masking)), "out_proj"), {}

    def decode(
        self, x: jax.Array, context: Context, cache: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Writes the latents of x into the cache, and attends to each token's row."""
        place = context.place
        assert place is not None
        q, latents = self._project(x, context)
        new = axes.constrain(latents.reshape(-1, *latents.shape[2:]), None, None, None)
        cache = cache.at[layer, place.pages, place.positions % PAGE].set(new)
        if isinstance(place, Chunk):
            row = kv_cache.chunk_row(cache, layer, new, place)
            y = self._attend(q, row, kv_cache.chunk_masking(place))
        else:
            y = self._attend_step(q[:, 0], cache, layer, place)[:, None]
        return self.out(y), cache

    def _project(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        """Returns the queries, [B, T, H, D], and what a cache holds of x, [B, T, 1, C + R]."""
        config, rotate = self.config, context.prepared
        q, kv = apply_each([self.wq_a if config.query_rank else self.query, self.wkv_a], x)
        if config.query_rank:
            q = checkpoint_name(axes.constrain(q, "batch", "length", None), "query_wa_proj")
            q = self.wq_b(checkpoint_name(self.q_norm(q), "mla_q"))
        q = checkpoint_name(axes.constrain(q, "batch", "length", "heads", None), "query_proj")
        kv = checkpoint_name(axes.constrain(kv, "batch", "length", None), "kv_wa_proj")
        q_plain, q_rotated = jnp.split(q, [config.plain_size], -1)
        latent, k_rotated = jnp.split(kv[:, :, None], [config.rank], -1)
        latent = checkpoint_name(self.kv_norm(latent), "mla_kv")
        return (
            jnp.concatenate([q_plain, rotate(q_rotated)], -1),
            jnp.concatenate([latent, rotate(k_rotated)], -1),
        )

    def _attend(self, q: jax.Array, latents: jax.Array, masking: Masking) -> jax.Array:
        """Makes every head's keys and values from the latents, and runs the attention op."""
        latent, k_rotated = jnp.split(latents, [self.config.rank], -1)
        kv = axes.constrain(self.wkv_b(latent[:, :, 0]), "batch", "length", "heads", None)
        k_plain, v = jnp.split(kv, [self.config.plain_size], -1)
        k_plain, v = checkpoint_name(k_plain, "key_proj"), checkpoint_name(v, "value_proj")
        k = jnp.concatenate([k_plain, jnp.repeat(k_rotated, self.config.heads, 2)], -1)
        return sharded_attention(q, k, v, masking, self.kernel_options, self.backend)

    def _attend_step(
        self, q: jax.Array, cache: jax.Array, layer: jax.Array, step: Step
    ) -> jax.Array:
        """Attends to the latents as they are, for one query of each row, [R, H, D].

        Making keys and values of a whole row would cost far more than one token's attention. So
        the keys' matrix is applied to the query instead, and the values' to the result.
        """
        config = self.config
        to_keys, to_values = jnp.split(self.wkv_b.whole_kernel(q.dtype), [config.plain_size], -1)
        q_plain, q_rotated = jnp.split(q, [config.plain_size], -1)
        q = jnp.concatenate([jnp.einsum("rhd,chd->rhc", q_plain, to_keys), q_rotated], -1)

        def read(pages: jax.Array) -> tuple[jax.Array, jax.Array]:
            latents = cache[layer, pages]
            return latents, latents[..., : config.rank]

        rule = kv_cache.Rule(self.kernel_options, self.backend, window=0)
        return jnp.einsum("rhc,chd->rhd", kv_cache.attend_step(read, q, step, rule), to_values)
