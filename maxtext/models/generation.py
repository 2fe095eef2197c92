"""Runs a model a few tokens at a time, with a cache of keys and values.

One block is compiled and called for each layer in turn, so a deep model compiles as fast as a
shallow one, and no layer's weights are copied out of a stack for each token.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.models.block import Block, Cache, Context
from maxtext.models.flax_nnx import nnx
from maxtext.models.model import Model
from maxtext.models.weights import Tree, of_layer
from maxtext.parallel import axes, matmul
from maxtext_kernels import masks

PROMPT_CHUNK = 128


class Decoding:
    """One sequence, of up to `length` tokens."""

    def __init__(self, model: Model, params: Tree, length: int) -> None:
        config, attention = model.config, model.config.block.attention
        self._model, self._seen = model, 0
        self._layers = [of_layer(params["decoder"], index) for index in range(config.layers)]
        self._ends, self._head = model.without_blocks(params), model.head(params)
        self._room = (length // PROMPT_CHUNK + 2) * PROMPT_CHUNK  # A chunk's padding fits too.
        shape = 1, self._room, attention.kv_heads, attention.head_size
        placed = axes.spec(shape, (None, None, "heads", None))
        self._caches = [
            Cache(*(jax.device_put(np.zeros(shape, jnp.dtype(config.dtype)), placed) for _ in "kv"))
            for _ in self._layers
        ]

    def feed(self, tokens: list[int]) -> np.ndarray:
        """Returns the logits of the token that follows these."""
        size = 1 if len(tokens) == 1 else PROMPT_CHUNK
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            # No real token sees the padding, and later ones write over its keys.
            padded = np.array([chunk + [0] * (size - len(chunk))], np.int32)
            x, context = _embed(self._model, self._room, self._ends, padded, self._seen)
            for index, layer in enumerate(self._layers):
                x, self._caches[index] = _block(self._model, layer, x, context, self._caches[index])
            self._seen += len(chunk)
        return np.asarray(_logits(self._model, self._ends, self._head, x, len(chunk) - 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _embed(
    model: Model, room: int, params: Tree, tokens: jax.Array, offset: jax.Array
) -> tuple[jax.Array, Context]:
    positions = offset + jnp.arange(tokens.shape[1])[None]
    x, context = model.embed(params, tokens, positions, jnp.asarray(masks.causal(1, room)), None)
    return x, dataclasses.replace(context, offset=offset)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _block(
    model: Model, params: Tree, x: jax.Array, context: Context, cache: Cache
) -> tuple[jax.Array, Cache]:
    block = Block(model.config.block)
    nnx.update(block, params)
    return block(x, context, jnp.int32(0), cache)


@functools.partial(jax.jit, static_argnums=0, out_shardings=jax.P())
def _logits(model: Model, params: Tree, head: jax.Array, x: jax.Array, at: jax.Array) -> jax.Array:
    hidden = model.finish(params, x[:, at, None], None)[0]
    return matmul.contract(hidden, 1, head, int(model.config.head.tied))[0]
