"""A whole model as training sees it: one parameter tree, whichever API stacks its blocks."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from maxtext.data.batch import Batch
from maxtext.models import linen_decoder, nnx_decoder, rope, weights
from maxtext.models.block import Context
from maxtext.models.config import DenseConfig, ModelConfig
from maxtext.models.layers import Dense, Dropout, Embed, Norm, Site
from maxtext.models.weights import Tree
from maxtext.parallel.axes import constrain
from maxtext_kernels import masks


class Head(NamedTuple):
    """The output projection. The loss applies it in tiles, so the model never does."""

    kernel: jax.Array  # [E, V], or [V, E] if tied.
    tied: bool


class _Ends(nnx.Module):
    """The layers before and after the blocks."""

    def __init__(self, config: ModelConfig) -> None:
        width, lookup = config.block.width, (config.dtype, config.one_hot_lookup)
        self.token_embedder = Embed(config.vocab_size, width, *lookup)
        self.decoder = nnx.Dict(decoder_norm=Norm(width, config.block.norm))
        if config.learned_positions:
            self.decoder["position_embedder"] = Embed(config.learned_positions, width, *lookup)
        if not config.head.tied:
            plain = DenseConfig(bias=False, quantization="")
            self.decoder["logits_dense"] = Dense(
                {"embed": width}, {"vocab": config.vocab_size}, plain, truncated=True
            )


@dataclasses.dataclass(frozen=True)
class Model:
    config: ModelConfig

    def weights(self) -> Tree:
        """The parameter tree, with a `Weight` at each leaf."""
        return self._weights

    @functools.cached_property
    def _weights(self) -> Tree:
        tree = nnx.to_pure_dict(nnx.state(_Ends(self.config)))
        blocks = nnx.to_pure_dict(nnx.state(nnx_decoder.Decoder(self.config)))
        if self.config.scan_layers:
            blocks = jax.tree.map(lambda weight: weight.stacked(self.config.layers), blocks)
        tree["decoder"] |= blocks
        return tree

    def abstract_params(self, mesh: Mesh) -> Tree:
        return jax.tree.map(lambda w: w.abstract(self.config.weight_dtype, mesh), self.weights())

    def initial_params(self, seed: int, mesh: Mesh) -> Tree:
        return weights.initialize(self.weights(), seed, self.config.weight_dtype, mesh)

    def hidden(self, params: Tree, batch: Batch, dropout_keys: jax.Array | None) -> jax.Array:
        """[B, T, E]: what the head turns into each slot's logits."""
        config, attention = self.config, self.config.block.attention
        blocks = {k: v for k, v in params["decoder"].items() if k.startswith("layers")}
        others = {k: v for k, v in params["decoder"].items() if k not in blocks}
        ends = _Ends(config)
        nnx.update(ends, params | {"decoder": others})
        rotation = None
        if attention.rope:
            rotation = rope.rotation(attention.rope, attention.head_size, batch.positions)
        context = Context(
            masks.window(batch.mask, config.window) if config.window else batch.mask,
            rotation,
            Dropout(dropout_keys if config.dropout_rate else None, config.dropout_rate),
        )
        dropout = context.dropout.fold_in(0)

        x = dropout(ends.token_embedder(batch.tokens), Site.EMBEDDING)
        if config.learned_positions:
            x += ends.decoder["position_embedder"](batch.positions)
        decoder = linen_decoder if config.linen else nnx_decoder
        x = decoder.apply(config, blocks, constrain(x, "batch", None, None), context)
        x = dropout(ends.decoder["decoder_norm"](x), Site.OUTPUT).astype(config.head.dtype)
        if batch.sources is not None:
            x = jnp.take_along_axis(x, batch.sources[:, :, None], axis=1)
        return x * config.block.width**-0.5 if config.head.normalize else x

    def head(self, params: Tree) -> Head:
        config = self.config.head
        if config.tied:
            kernel = params["token_embedder"]["embedding"]
        else:
            kernel = params["decoder"]["logits_dense"]["kernel"]
        if config.rounding != config.dtype:  # XLA may drop a pair of casts, but never this.
            bits = jnp.finfo(config.rounding)
            kernel = jax.lax.reduce_precision(kernel, bits.nexp, bits.nmant)
        return Head(kernel.astype(config.dtype), config.tied)

    def flops_per_row(self, length: int) -> float:
        """Forward and backward, by MaxText's formula, which counts attention as causal."""
        config, block, attention = self.config, self.config.block, self.config.block.attention
        mlp = block.mlp_width * (len(block.activations) + 1)
        projections = 2 * attention.head_size * (attention.heads + attention.kv_heads)
        products = block.width * (config.layers * (mlp + projections) + config.vocab_size)
        scores = config.layers * length * attention.heads * attention.head_size
        return 6.0 * length * (products + scores)
