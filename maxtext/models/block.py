"""One transformer block: two residual branches, each with its norms."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.config import BlockConfig, Names
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import LOAD, Context, LayerOptions, Load, RowLosses
from maxtext.models.layers.dropout import Site
from maxtext.models.layers.norm import Norm
from maxtext.models.remat import BLOCK_INPUT
from maxtext.models.weights import Tree
from maxtext.parallel.axes import constrain


class Aux(NamedTuple):
    """What leaves a block beside its output. A scan stacks it along a new first axis."""

    row_losses: RowLosses
    features: jax.Array | None  # The mixer's output, [B, T, E], if the block was asked for it.
    load: Load | None  # If it has a mixture.


class Block(nnx.Module):
    """Adds the mixer's output to x, and then the feed-forward layer's."""

    def __init__(
        self, config: BlockConfig, width: int, options: LayerOptions, keep_features: bool = False
    ) -> None:
        self.config, self.keep_features = config, keep_features
        for names, layer in (
            (config.mixer_names, config.mixer),
            (config.feed_forward_names, config.feed_forward),
        ):
            setattr(self, names.layer, layer.build(width, options))
            for name in filter(None, [names.pre_norm, names.post_norm]):
                setattr(self, name, Norm(width, config.norm))
        if options.lora_modules is not None:  # A layer does not know its own path.
            for keys, module in list(nnx.iter_modules(self)):
                if hasattr(module, "choose_adapters"):
                    module.choose_adapters("/".join(map(str, keys)), options)

    def __call__(self, x: jax.Array, context: Context, layer: jax.Array) -> tuple[jax.Array, Aux]:
        """Returns the block's output, [B, T, E] as x is. `layer` is its number in the model."""
        x = checkpoint_name(x, BLOCK_INPUT)
        # Dropout's number 0 is for the sites outside the blocks.
        context = dataclasses.replace(context, dropout=context.dropout.fold_in(layer + 1))
        names = self.config.mixer_names
        mixed, mixer_losses = getattr(self, names.layer)(self._norm(names.pre_norm, x), context)
        x, feed_forward_losses = self._feed_forward(self._add(x, mixed, names), context)
        if self.config.output_dropout:
            x = constrain(context.dropout(x, Site.BLOCK), "batch", "length", None)
        features = mixed if self.keep_features else None
        load = feed_forward_losses.pop(LOAD, None)
        return x, Aux(add_losses(mixer_losses, feed_forward_losses), features, load)

    def decode(
        self, x: jax.Array, context: Context, cache: Any, layer: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Returns the output for new tokens, and the new cache. See `Mixer.decode`."""
        names = self.config.mixer_names
        mixer = getattr(self, names.layer)
        mixed, cache = mixer.decode(self._norm(names.pre_norm, x), context, cache, layer)
        return self._feed_forward(self._add(x, mixed, names), context)[0], cache

    def _feed_forward(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        names = self.config.feed_forward_names
        y, losses = getattr(self, names.layer)(self._norm(names.pre_norm, x), context)
        return self._add(x, y, names), losses

    def _add(self, x: jax.Array, branch: jax.Array, names: Names) -> jax.Array:
        branch = self._norm(names.post_norm, branch)
        if (multiplier := self.config.residual_multiplier) != 1:  # bfloat16 would round the factor.
            branch = (branch.astype(jnp.float32) * multiplier).astype(branch.dtype)
        return constrain(x + branch, "batch", "length", None)

    def _norm(self, name: str | None, x: jax.Array) -> jax.Array:
        return getattr(self, name)(x) if name else x


def declared_weights(module: nnx.Module) -> Tree:
    """Returns the tree of `Weight`s of a module that has just been built."""
    return nnx.to_pure_dict(nnx.state(module))


def add_losses(total: RowLosses, more: RowLosses) -> RowLosses:
    """Returns the losses of both, summed where they have the same name."""
    return total | {name: total.get(name, 0) + loss for name, loss in more.items()}
