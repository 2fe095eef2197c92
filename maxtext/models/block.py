"""One transformer block: a mixer, such as attention, and then a feed-forward layer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext.errors import UserError
from maxtext.models.config import BlockConfig, Names
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import LOAD, Context, LayerOptions, Load, RowLosses
from maxtext.models.layers.dropout import Site
from maxtext.models.layers.norm import Norm
from maxtext.models.remat import BLOCK_INPUT
from maxtext.models.weights import Tree, Weight
from maxtext.parallel.axes import RULES, constrain


class Aux(NamedTuple):
    """What a block returns beside its output. A scan stacks it along a new first axis."""

    row_losses: RowLosses
    features: jax.Array | None  # The mixer's output, [B, T, E], if the block was asked for it.
    load: Load | None  # The use of its experts, if it has a mixture of experts.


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
        if options.lora_modules is not None:  # Only the block knows its layers' paths.
            for keys, module in list(nnx.iter_modules(self)):
                if hasattr(module, "choose_adapters"):
                    module.choose_adapters("/".join(map(str, keys)), options)

    def __call__(self, x: jax.Array, context: Context, layer: jax.Array) -> tuple[jax.Array, Aux]:
        """Returns the block's output, [B, T, E] as x is. `layer` is its number in the model."""
        x = checkpoint_name(x, BLOCK_INPUT)
        # Add 1, because dropout outside the blocks folds in 0.
        context = dataclasses.replace(context, dropout=context.dropout.fold_in(layer + 1))
        names = self.config.mixer_names
        mixed, mixer_losses = self._run_layer(names, x, context)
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
        y, losses = self._run_layer(names, x, context)
        return self._add(x, y, names), losses

    def _run_layer(
        self, names: Names, x: jax.Array, context: Context
    ) -> tuple[jax.Array, RowLosses]:
        layer = getattr(self, names.layer)
        result = layer(self._norm(names.pre_norm, x), context)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if not is_pair or jnp.shape(result[0]) != x.shape:
            raise UserError(
                f"the layer {type(layer).__name__} must return an array of its input's shape and a "
                "dict of auxiliary losses, as in `return y, {}`"
            )
        for name, loss in result[1].items():
            if name != LOAD and jnp.shape(loss) != x.shape[:1]:
                raise UserError(
                    f"the loss {name!r} of the layer {type(layer).__name__} must have one value "
                    f"for each row, and has the shape {list(jnp.shape(loss))}"
                )
        return result

    def _add(self, x: jax.Array, branch: jax.Array, names: Names) -> jax.Array:
        branch = self._norm(names.post_norm, branch)
        if (multiplier := self.config.residual_multiplier) != 1:  # bfloat16 would round the factor.
            branch = (branch.astype(jnp.float32) * multiplier).astype(branch.dtype)
        return constrain((x + branch).astype(x.dtype), "batch", "length", None)

    def _norm(self, name: str | None, x: jax.Array) -> jax.Array:
        return getattr(self, name)(x) if name else x


def declared_weights(module: nnx.Module) -> Tree:
    """Returns the `Weight` declarations of a newly built module, as a tree.

    Raises:
      UserError: if a user's layer holds arrays, or names axes that cannot be sharded.
    """
    weights = nnx.to_pure_dict(nnx.state(module))
    for keys, weight in jax.tree.leaves_with_path(weights):
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        if not isinstance(weight, Weight):
            raise UserError(
                f"{path} is an array, which cannot be sharded or loaded here. In a layer, use "
                "maxtext.Dense in place of nnx.Linear, and nnx.Param(maxtext.Weight(...)) for "
                "other parameters"
            )
        if len(weight.axes) != len(weight.shape) or not set(weight.axes) <= RULES.keys():
            raise UserError(
                f"{path} has the shape {weight.shape} and the axes {weight.axes}. Give each "
                'dimension one of "embed", "mlp", "heads" and None'
            )
    return weights


def add_losses(total: RowLosses, more: RowLosses) -> RowLosses:
    """Returns the losses of both, summed where they have the same name."""
    return total | {name: total.get(name, 0) + loss for name, loss in more.items()}
