"""The whole model, as functions of one parameter tree, whether NNX or Linen runs its blocks.

Start at `Model.forward`. Shapes use B for rows, T for their length, E for the model's width and V
for the vocabulary.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh

from maxtext.data.batch import Batch
from maxtext.models import cpu_stack, init, linen_stack, nnx_stack, offload, pipeline_stack, stack
from maxtext.models.block import Aux, Block, declared_weights
from maxtext.models.config import ModelConfig, Target
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import quantized
from maxtext.models.layers.base import Context, LayerOptions, RowLosses
from maxtext.models.layers.dense import Dense
from maxtext.models.layers.dropout import Dropout, Site
from maxtext.models.layers.embed import Embed
from maxtext.models.layers.norm import Norm
from maxtext.models.params import (
    EMBEDDING,
    HEAD,
    Leaves,
    Stack,
    Stacking,
    flatten,
    merge,
    subtree,
    unflatten,
)
from maxtext.models.weights import Role, Tree, Weight
from maxtext.parallel import matmul
from maxtext.parallel.axes import constrain


@struct.dataclass
class Output:
    """The final hidden states and the output layer's kernel, whose product is the logits.

    The model does not multiply them, as the logits would be large. A loss does, a tile at a time.
    """

    hidden: Any  # [B, T, E]
    kernel: Any  # [E, V], or [V, E] if tied.
    tied: bool = struct.field(pytree_node=False)
    cap: float = struct.field(pytree_node=False, default=0.0)  # See `soft_cap`.

    def logits(self) -> jax.Array:
        """Returns the float32 logits [N, V], if `hidden` is a tile [N, E]. It has no gradient."""
        products = matmul.contract(self.hidden, 1, self.kernel, 1 if self.tied else 0)
        return soft_cap(products, self.cap)


def soft_cap(logits: jax.Array, cap: float) -> jax.Array:
    """Returns the logits squeezed smoothly between -cap and cap; or as they are, if that is 0."""
    return cap * jnp.tanh(logits / cap) if cap else logits


class Forward(NamedTuple):
    """The result of a forward pass.

    Attributes:
      output: What `token_logprobs` takes: the output layer, and in `output.hidden` the hidden state
        that predicts each target, [rows, length, width].
      row_losses: The layers' auxiliary losses by name, each [rows], summed over the layers.
      features: The attention layer's output, [B, T, E], of each block that was asked for.
      loads: How many of the batch's tokens chose each expert. It is empty for a dense model.
    """

    output: Output
    row_losses: RowLosses
    features: list[jax.Array]
    loads: stack.Loads


def real_tokens(batch: Batch) -> jax.Array:
    """Returns bool [B, T], false for padding: a token with no parent, no child and no target."""
    slots, counts = jnp.arange(batch.mask.shape[1]), batch.weights != 0
    if batch.sources is not None:
        counts = jax.vmap(lambda own, at: jnp.zeros_like(own).at[at].max(own))(
            counts, batch.sources
        )
    return (batch.positions > 0) | (batch.mask > slots + 1) | counts


class _OuterLayers(nnx.Module):
    """The layers before and after the blocks."""

    def __init__(self, config: ModelConfig) -> None:
        width, lookup = config.width, (config.dtype, config.one_hot_lookup)
        self.token_embedder = Embed(config.vocab_size, width, Role.EMBEDDING, *lookup)
        self.decoder = nnx.Dict(decoder_norm=Norm(width, config.decoder.final_norm))
        if positions := config.learned_positions:
            self.decoder["position_embedder"] = Embed(positions, width, Role.POSITIONS, *lookup)
        if not config.head.tied:
            self.decoder["logits_dense"] = Dense(
                {"embed": width},
                {"vocab": config.vocab_size},
                LayerOptions(),  # The head is never quantised or adapted.
                truncated=True,
                role=Role.HEAD,
            )


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder-only language model, as pure functions of a parameter tree. It holds no arrays."""

    config: ModelConfig

    @functools.cached_property
    def stacking(self) -> Stacking:
        """The map from the model's blocks to their paths in the parameter tree."""
        return Stacking(self.config.decoder.groups)

    @property
    def pipelined(self) -> list[Stack]:
        """The stacks of the group that runs as a pipeline; none without one."""
        return self.stacking.groups[self.config.pipeline.group] if self.config.pipeline else []

    @functools.cached_property
    def weights(self) -> Tree:
        """The parameter tree, with a `Weight` at each leaf."""
        config = self.config
        blocks: Tree = {}
        for own in self.stacking.stacks:
            declared = declared_weights(Block(own.block, config.width, config.options))
            if config.scan_layers and own.is_stacked:
                is_by_stage = own in self.pipelined and config.stores_layers_by_stage
                axis = "layers" if is_by_stage else None
                stacked = operator.methodcaller("stacked", len(own.layers), axis)
                declared = jax.tree.map(stacked, declared)
            for path in [own.path] if config.scan_layers else own.layer_paths:
                blocks[path] = blocks.get(path, {}) | declared
        leaves = flatten(merge(declared_weights(_OuterLayers(config)), blocks))
        return unflatten({path: self._as_targeted(path, x) for path, x in leaves.items()})

    @functools.cached_property
    def unquantized(self) -> "Model":
        """The model with floats in place of QLoRA's quantised matrices."""
        if not self.config.options.weight_qtype:
            return self
        options = dataclasses.replace(self.config.options, weight_qtype="", weight_tile=0)
        return Model(dataclasses.replace(self.config, options=options))

    @property
    def parameter_count(self) -> int:
        """The number of elements in all of the weights."""
        return sum(weight.parameter_count for weight in jax.tree.leaves(self.unquantized.weights))

    def abstract_params(self, mesh: Mesh) -> Tree:
        """Returns the shape, dtype and sharding of each parameter."""
        return jax.tree.map(lambda w: w.abstract(self.config.weight_dtype, mesh), self.weights)

    def initial_params(self, seed: int, mesh: Mesh) -> Tree:
        """Returns random parameters, which are the same on any mesh."""
        leaves, dtype = dict[str, Any](), self.config.weight_dtype
        for path, weight in flatten(self.unquantized.weights).items():
            made = subtree(init.initialize({path: weight}, self.stacking, seed, dtype, mesh), path)
            is_quantized = subtree(self.weights, path).dtype
            leaves |= self.quantize(path, made, mesh) if is_quantized else {path: made}
        return unflatten(leaves)

    def quantize(self, path: str, matrix: jax.Array, mesh: Mesh) -> Leaves:
        """Quantises a matrix for QLoRA, and returns its values and its scales by their paths."""
        options, paths = self.config.options, (path, path + quantized.SCALE)
        shardings = tuple(subtree(self.weights, own).abstract("", mesh).sharding for own in paths)
        arrays = jax.jit(quantized.quantize, static_argnums=(1, 2, 3), out_shardings=shardings)(
            matrix,
            subtree(self.unquantized.weights, path),
            options.weight_qtype,
            options.weight_tile,
        )
        # Wait, or the float matrices would pile up in memory while they queue to be quantised.
        return dict(zip(paths, jax.block_until_ready(arrays), strict=True))

    def forward(
        self,
        params: Tree,
        batch: Batch,
        dropout_keys: jax.Array | None = None,
        feature_layers: Sequence[int] = (),
    ) -> Forward:
        """Runs the model on a batch.

        In an objective, pass `context.dropout_keys`. With None there is no dropout.
        """
        config = self.config
        dropout = Dropout(dropout_keys if config.dropout_rate else None, config.dropout_rate)
        positions = constrain(batch.positions, "batch", "length")
        is_real = constrain(real_tokens(batch), "batch", "length")
        context = Context(positions, batch.mask, is_real, dropout, is_causal=batch.is_causal)
        x, row_losses, features, loads = stack.walk(
            self.stacking,
            params,
            self.embed(params, batch.tokens, context),
            stack.prepare_contexts(self.stacking, context),
            functools.partial(self._run_segment, bool(feature_layers), context),
            scanned=config.scan_layers,
            feature_layers=feature_layers,
            pipelined_group=config.pipeline.group if config.pipeline else None,
        )
        hidden = batch.at_sources(self.finish(params, x, dropout))
        hidden = constrain(hidden, "batch", "length", None)
        output = Output(hidden, self.head(params), config.head.tied, config.decoder.logit_cap)
        return Forward(output, row_losses, features, loads)

    def output(self, params: Tree, batch: Batch) -> Output:
        """Runs the model for its logits alone, with no dropout: to score, or as a reference."""
        return self.forward(params, batch).output

    def embed(self, params: Tree, tokens: jax.Array, context: Context) -> jax.Array:
        """Returns the first block's input, [B, T, E], for tokens [B, T]."""
        outer = self._outer_layers(params)
        x = outer.token_embedder(constrain(tokens, "batch", "length"))
        if (multiplier := self.config.decoder.embedding_multiplier) != 1:
            x *= multiplier
        x = context.dropout.fold_in(0)(x, Site.EMBEDDING)
        if self.config.learned_positions:
            x += outer.decoder["position_embedder"](context.positions)
        return constrain(x, "batch", "length", None)

    def finish(self, params: Tree, x: jax.Array, dropout: Dropout) -> jax.Array:
        """Applies the final norm and dropout to the last block's output, [B, T, E]."""
        head, x = self.config.head, self._outer_layers(params).decoder["decoder_norm"](x)
        if (multiplier := self.config.decoder.logit_multiplier) != 1:
            x = x.astype(jnp.float32) * multiplier  # In bfloat16, the factor would be rounded.
        x = dropout.fold_in(0)(x, Site.OUTPUT).astype(head.dtype)
        return x * self.config.width**-0.5 if head.normalize else x

    def head(self, params: Tree) -> jax.Array:
        """Returns the head's kernel in the dtype of its matmul: [E, V], or [V, E] if tied."""
        config = self.config.head
        kernel = subtree(params, EMBEDDING if config.tied else HEAD)
        if config.rounding != config.dtype:  # XLA may remove two casts, but not reduce_precision.
            bits = jnp.finfo(config.rounding)
            kernel = jax.lax.reduce_precision(kernel, bits.nexp, bits.nmant)
        return kernel.astype(config.dtype)

    def flops_per_row(self, length: int) -> float:
        """Returns the FLOPs of the forward and backward pass over one row, as MaxText counts."""
        width = self.config.width
        blocks = sum(
            len(own.layers) * layer.multiply_adds(width, length)
            for own in self.stacking.stacks
            for layer in (own.block.mixer, own.block.feed_forward)
        )
        return 6.0 * length * (blocks + width * self.config.vocab_size)

    def _as_targeted(self, path: str, weight: Weight) -> Weight:
        """Makes an adapter start at zero in the layers that LoRA leaves out. See `targets.py`."""
        targets = self.config.lora_targets
        if not (targets and weight.role is Role.ADAPTER and (at := self.stacking.locate(path))):
            return weight
        module = at.name[: -len("/lora_a")]
        idle = [i for i, layer in enumerate(at.layers) if Target(layer, module) not in targets]
        if weight.layers:
            return dataclasses.replace(weight, zero_layers=tuple(idle))
        return dataclasses.replace(weight, std=0.0) if idle else weight

    def _run_segment(
        self, keep_features: bool, context: Context, segment: stack.Segment, x: jax.Array
    ) -> tuple[jax.Array, Sequence[Aux]]:
        """Runs one segment of the blocks, with the implementation that suits the config."""
        config = self.config
        api = linen_stack if config.linen else nnx_stack
        if segment.is_pipelined:
            run_with = functools.partial(api.run_segment, keep_features)
            return pipeline_stack.run_segment(config, run_with, context, segment, x)
        run = functools.partial(api.run_segment, keep_features, config)
        if segment.is_scanned and matmul.on_single_cpu():
            return cpu_stack.run_segment(config, run, segment, x)
        if config.remat and config.remat.on_host and not segment.is_scanned:
            return offload.run_and_wait(run, segment, x)
        return run(segment, x)

    def _outer_layers(self, params: Tree) -> _OuterLayers:
        outer = _OuterLayers(self.config)
        nnx.update(outer, self.stacking.without_blocks(params))
        return outer
