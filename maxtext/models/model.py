"""A whole model as training sees it: one parameter tree, whichever API stacks its blocks."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh

from maxtext.data.batch import Batch
from maxtext.models import linen_decoder, nnx_decoder, rope, weights
from maxtext.models.block import Context
from maxtext.models.config import DenseConfig, ModelConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import Dense, Dropout, Embed, Norm, Site
from maxtext.models.weights import Tree
from maxtext.parallel.axes import constrain
from maxtext_kernels import masks


@struct.dataclass
class Output:
    """The two factors of the logits. The loss multiplies them in tiles, so the model never does."""

    hidden: Any  # [B, T, E]
    kernel: Any  # [E, V], or [V, E] if tied.
    tied: bool = struct.field(pytree_node=False)


def at_sources(x: jax.Array, batch: Batch) -> jax.Array:
    """For each slot, the value at the token that predicts it."""
    return x if batch.sources is None else jax.vmap(lambda row, at: row[at])(x, batch.sources)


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


def _windowed(mask: jax.Array, depths: jax.Array, size: int) -> jax.Array:
    """A key is cut off where the token `size` after it is `size` deeper, as on a chain. A tree is
    left whole: its readers refuse one that is deeper than the window."""
    narrow = masks.window(mask, size)
    if depths.shape != mask.shape:  # A few queries, and a cache.
        return narrow
    return jnp.where(jnp.roll(depths, -size, axis=1) - depths == size, narrow, mask)


@dataclasses.dataclass(frozen=True)
class Model:
    config: ModelConfig

    @functools.cached_property
    def weights(self) -> Tree:
        """The parameter tree, with a `Weight` at each leaf."""
        tree = nnx.to_pure_dict(nnx.state(_Ends(self.config)))
        blocks = nnx.to_pure_dict(nnx.state(nnx_decoder.Decoder(self.config)))
        if self.config.scan_layers:
            blocks = jax.tree.map(lambda weight: weight.stacked(self.config.layers), blocks)
        tree["decoder"] |= blocks
        return tree

    def abstract_params(self, mesh: Mesh) -> Tree:
        return jax.tree.map(lambda w: w.abstract(self.config.weight_dtype, mesh), self.weights)

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(w.shape) * (w.layers or 1) for w in jax.tree.leaves(self.weights))

    def initial_params(self, seed: int, mesh: Mesh) -> Tree:
        return weights.initialize(self.weights, seed, self.config.weight_dtype, mesh)

    def output(self, params: Tree, batch: Batch, dropout_keys: jax.Array | None = None) -> Output:
        return self.output_and_features(params, batch, dropout_keys, ())[0]

    def output_and_features(
        self, params: Tree, batch: Batch, dropout_keys: jax.Array | None, layers: Sequence[int]
    ) -> tuple[Output, list[jax.Array]]:
        """The features are the attention outputs of those layers, each [B, T, E]."""
        blocks = {k: v for k, v in params["decoder"].items() if k.startswith("layers")}
        x, context = self.embed(params, batch.tokens, batch.positions, batch.mask, dropout_keys)
        context = dataclasses.replace(context, wants_features=bool(layers))
        decoder = linen_decoder if self.config.linen else nnx_decoder
        x, features = decoder.apply(self.config, blocks, x, context)
        x = at_sources(self.finish(params, x, dropout_keys), batch)
        hidden = constrain(x, "batch", "length", None)
        output = Output(hidden, self.head(params), self.config.head.tied)
        return output, [features[layer] for layer in layers]

    def embed(
        self,
        params: Tree,
        tokens: jax.Array,
        positions: jax.Array,
        mask: jax.Array,
        dropout_keys: jax.Array | None,
    ) -> tuple[jax.Array, Context]:
        """What the first block takes."""
        config, attention, ends = self.config, self.config.block.attention, self._ends(params)
        tokens, positions = (constrain(x, "batch", "length") for x in (tokens, positions))
        context = Context(
            _windowed(mask, positions, config.window) if config.window else mask,
            rope.rotation(attention.rope, attention.head_size, positions)
            if attention.rope
            else None,
            self._dropout(dropout_keys),
        )
        x = context.dropout.fold_in(0)(ends.token_embedder(tokens), Site.EMBEDDING)
        if config.learned_positions:
            x += ends.decoder["position_embedder"](positions)
        return constrain(x, "batch", "length", None), context

    def finish(self, params: Tree, x: jax.Array, dropout_keys: jax.Array | None) -> jax.Array:
        """From what the last block gives to what the head takes."""
        config, x = self.config, self._ends(params).decoder["decoder_norm"](x)
        x = self._dropout(dropout_keys).fold_in(0)(x, Site.OUTPUT).astype(config.head.dtype)
        return x * config.block.width**-0.5 if config.head.normalize else x

    def without_blocks(self, params: Tree) -> Tree:
        others = {k: v for k, v in params["decoder"].items() if not k.startswith("layers")}
        return params | {"decoder": others}

    def _ends(self, params: Tree) -> _Ends:
        ends = _Ends(self.config)
        nnx.update(ends, self.without_blocks(params))
        return ends

    def _dropout(self, keys: jax.Array | None) -> Dropout:
        return Dropout(keys if self.config.dropout_rate else None, self.config.dropout_rate)

    def head(self, params: Tree) -> jax.Array:
        config = self.config.head
        if config.tied:
            kernel = params["token_embedder"]["embedding"]
        else:
            kernel = params["decoder"]["logits_dense"]["kernel"]
        if config.rounding != config.dtype:  # XLA may drop a pair of casts, but never this.
            bits = jnp.finfo(config.rounding)
            kernel = jax.lax.reduce_precision(kernel, bits.nexp, bits.nmant)
        return kernel.astype(config.dtype)

    def flops_per_row(self, length: int) -> float:
        """Forward and backward, by MaxText's formula, which counts attention as causal."""
        config, block, attention = self.config, self.config.block, self.config.block.attention
        mlp = block.mlp_width * (len(block.activations) + 1)
        projections = 2 * attention.head_size * (attention.heads + attention.kv_heads)
        products = block.width * (config.layers * (mlp + projections) + config.vocab_size)
        scores = config.layers * length * attention.heads * attention.head_size
        return 6.0 * length * (products + scores)
