"""Runs a model a few tokens at a time, with a cache for each layer.

Each kind of block is compiled once and called for each layer in turn, so a deep model compiles as
fast as a shallow one, and no layer's weights are copied out of a stack for each token.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.models import stack
from maxtext.models.block import Aux, Block
from maxtext.models.config import BlockConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context, LayerOptions
from maxtext.models.layers.dropout import Dropout
from maxtext.models.model import Model, head_logits
from maxtext.models.weights import Tree
from maxtext_kernels import masks

PROMPT_CHUNK = 128
_NO_DROPOUT = Dropout(None, 0.0)


class Decoding:
    """The state of decoding one sequence of up to `length` tokens."""

    def __init__(self, model: Model, params: Tree, length: int) -> None:
        config, stacking = model.config, model.stacking
        self._model, self._tokens_fed = model, 0
        self._params = stacking.unscanned(params)
        self._outer_params, self._head = stacking.without_blocks(params), model.head(params)
        self._capacity = (length // PROMPT_CHUNK + 2) * PROMPT_CHUNK  # A chunk's padding fits too.
        self._caches = {
            layer: own.block.mixer.empty_cache(config.width, self._capacity, config.dtype)
            for own in stacking.stacks
            for layer in own.layers
        }

    def feed(self, tokens: list[int]) -> np.ndarray:
        """Adds tokens to the sequence, and returns the logits [V] of the one that follows them."""
        model, size = self._model, 1 if len(tokens) == 1 else PROMPT_CHUNK
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            # No real token sees the padding, and later ones write over it in the cache.
            padded = np.array([chunk + [0] * (size - len(chunk))], np.int32)
            x, contexts = _embed(
                model, self._capacity, self._outer_params, padded, self._tokens_fed
            )
            x, _, _ = stack.walk(
                model.stacking, self._params, x, contexts, self._run_segment, scanned=False
            )
            self._tokens_fed += len(chunk)
        return np.asarray(_logits(model, self._outer_params, self._head, x, len(chunk) - 1))

    def _run_segment(self, segment: stack.Segment, x: jax.Array) -> tuple[jax.Array, Sequence[Aux]]:
        (block,), (params,), (context,) = segment.blocks, segment.params, segment.contexts
        options, layer = self._model.config.options, int(segment.layers[0])
        x, self._caches[layer] = _block(block, options, params, x, context, self._caches[layer])
        return x, [Aux({}, None)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _embed(
    model: Model, capacity: int, params: Tree, tokens: jax.Array, offset: jax.Array
) -> tuple[jax.Array, list[Context]]:
    positions = offset + jnp.arange(tokens.shape[1])[None]
    context = Context(positions, jnp.asarray(masks.causal(1, capacity)), _NO_DROPOUT, offset)
    return model.embed(params, tokens, context), stack.prepare_contexts(model.stacking, context)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def _block(
    config: BlockConfig,
    options: LayerOptions,
    params: Tree,
    x: jax.Array,
    context: Context,
    cache: Any,
) -> tuple[jax.Array, Any]:
    block = Block(config, x.shape[-1], options)
    nnx.update(block, params)
    return block.decode(x, context, cache)


@functools.partial(jax.jit, static_argnums=0, out_shardings=jax.P())
def _logits(model: Model, params: Tree, head: jax.Array, x: jax.Array, at: jax.Array) -> jax.Array:
    hidden = model.finish(params, x[:, at, None], _NO_DROPOUT)[0]
    return head_logits(hidden, head, model.config.head.tied)[0]
