"""The model's side of decoding: runs new tokens through it, with a paged cache.

`models/layers/paging.py` says how the cache is paged. Which pages a row has is up to the caller.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.inference.weights import Weights, prepare
from maxtext.models import stack
from maxtext.models.block import Block
from maxtext.models.config import BlockConfig
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context, LayerOptions
from maxtext.models.layers.dropout import Dropout
from maxtext.models.layers.paging import PAGE, CacheSize, Chunk, Forks, Step
from maxtext.models.layers.stored import StoredExperts, StoredMatrix, products
from maxtext.models.model import Model, soft_cap
from maxtext.models.params import Stack, flatten
from maxtext.models.weights import LAYER_AXIS, Tree

__all__ = ["PAGE", "Cache", "Chunk", "Decoder", "Weights"]

Cache = tuple[Any, ...]  # A pytree of arrays: the mixers' own, for each of the model's stacks.
_NO_DROPOUT = Dropout(None, 0.0)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model's decoding, as pure functions. It holds no arrays, and is hashable.

    Every method needs the mesh to be current. `prefill`, `step`, `logits` and `fork` are meant to
    be traced. Donate the cache to the jitted function, and it is updated in place.

    Attributes:
      model: what is run.
      int8: `prepare` rounds the dense layers, the experts and the head to int8, but no adapter.
    """

    model: Model
    int8: bool = False

    def prepare(self, params: Tree, donate: bool = False) -> Weights:
        """Returns the weights that the other methods take. Do not trace it.

        Args:
          params: the model's, scanned or not, with any adapters.
          donate: the caller has no more use for `params`, whose arrays may be deleted as they are
            laid out for faster decoding. Otherwise the weights are those arrays, with no copy,
            unless they are to be int8.
        """
        return prepare(self.model, params, self.int8, donate)

    def empty_cache(self, pages: int, rows: int) -> Cache:
        """Returns a cache of so many pages, the scrap page included, for up to `rows` rows."""
        shapes = self.abstract_cache(pages, rows)
        return jax.tree.map(lambda x: _zeros(x.shape, x.dtype, x.sharding.spec), shapes)

    def abstract_cache(self, pages: int, rows: int) -> Cache:
        """Returns the shape, dtype and sharding of each array of `empty_cache`."""
        config = self.model.config
        return tuple(
            own.block.mixer.cache_shapes(
                config.width, config.options, CacheSize(len(own.layers), pages, rows), config.dtype
            )
            for own in self.model.stacking.stacks
        )

    def cache_bytes(self, pages: int, rows: int) -> int:
        """Returns the bytes that `empty_cache` takes on each device."""
        leaves = jax.tree.leaves(self.abstract_cache(pages, rows))
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    def prefill(self, weights: Weights, cache: Cache, chunk: Chunk) -> tuple[jax.Array, Cache]:
        """Adds a chunk of T tokens to the cache. Returns their hidden states, [T, E], and it."""
        chunk = jax.tree.map(jnp.asarray, chunk)
        hidden, cache = self._run(weights, cache, chunk.tokens[None], chunk.positions[None], chunk)
        return hidden[0], cache

    def step(
        self,
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        pages: jax.Array,
        active: jax.Array,
    ) -> tuple[jax.Array, Cache]:
        """Adds a token to each active row. Returns their hidden states, [R, E], and the cache.

        Args:
          weights: from `prepare`.
          cache: with positions[r] tokens of each row r.
          tokens: int32 [R].
          positions: int32 [R], of these tokens.
          pages: int32 [R, N], each row's page table, with the page of its new token. Later entries
            may name any page, and cost next to nothing: the work follows the longest active row.
          active: bool [R]. The other rows change nothing, and their hidden states mean nothing.
        """
        tokens, positions = jnp.where(active, tokens, 0), jnp.where(active, positions, 0)
        place = Step(positions, jnp.asarray(pages), jnp.asarray(active))
        hidden, cache = self._run(weights, cache, tokens[:, None], positions[:, None], place)
        return hidden[:, 0], cache

    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        """Returns the float32 logits, [R, V], of the tokens that follow hidden states [R, E]."""
        (logits,) = products(hidden, [weights.head], jnp.float32)
        return soft_cap(logits, self.model.config.decoder.logit_cap)

    def fork(
        self,
        cache: Cache,
        source_rows: jax.Array,
        target_rows: jax.Array,
        source_pages: jax.Array,
        target_pages: jax.Array,
    ) -> Cache:
        """Returns the cache with pages, and any state of rows, copied. See `paging.Forks`."""
        forks = Forks(*map(jnp.asarray, (source_rows, target_rows, source_pages, target_pages)))
        stacks = zip(self.model.stacking.stacks, cache, strict=True)
        return tuple(own.block.mixer.fork(own_cache, forks) for own, own_cache in stacks)

    def _run(
        self,
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        place: Chunk | Step,
    ) -> tuple[jax.Array, Cache]:
        """Returns the head's input, [B, T, E], for tokens [B, T], and the new cache."""
        model, stacking, params = self.model, self.model.stacking, weights.params
        context = Context(positions, None, place.active.reshape(tokens.shape), _NO_DROPOUT, place)
        x = model.embed(params, tokens, context)
        contexts = dict(
            zip(stacking.stacks, stack.prepare_contexts(stacking, context), strict=True)
        )
        caches = dict(zip(stacking.stacks, cache, strict=True))
        is_scanned = stacking.is_scanned(flatten(params))
        stacked = {
            own: _layers_first(own.params_at(params, own.path))
            for own in stacking.stacks
            if is_scanned and own.is_stacked
        }

        def run_cycle(stacks: Sequence[Stack], repeat: Any, carry: Any) -> Any:
            x, own_caches = carry[0], list(carry[1])
            for i, own in enumerate(stacks):
                if own in stacked:
                    layer = _take_layer(stacked[own], repeat)
                else:
                    layer = stacking.block_params(params, own.layers[repeat])
                x, own_caches[i] = _run_block(
                    own.block, model.config.options, layer, x, contexts[own], own_caches[i], repeat
                )
            return x, own_caches

        for stacks in stacking.groups:
            carry, repeats = (x, [caches[own] for own in stacks]), len(stacks[0].layers)
            if stacks[0] in stacked:
                carry = jax.lax.fori_loop(0, repeats, functools.partial(run_cycle, stacks), carry)
            else:
                for repeat in range(repeats):
                    carry = run_cycle(stacks, repeat, carry)
            x = carry[0]
            caches.update(zip(stacks, carry[1], strict=True))
        return model.finish(params, x, _NO_DROPOUT), tuple(caches.values())


def _is_matrix(node: Any) -> bool:
    return isinstance(node, StoredMatrix | StoredExperts)


def _layers_first(params: Tree) -> Tree:
    """Moves the layer axis of scanned parameters to the front, so that a loop can index them.

    Matrices are left as they are, because they are too large to copy.
    """
    return jax.tree.map(
        lambda w: w if _is_matrix(w) else jnp.moveaxis(w, LAYER_AXIS, 0), params, is_leaf=_is_matrix
    )


def _take_layer(params: Tree, index: jax.Array) -> Tree:
    """Returns one layer of the result of `_layers_first`. Matrices stay in their stacks."""

    def take(w: Any) -> Any:
        if _is_matrix(w):
            return dataclasses.replace(w, layer=index)
        return jax.lax.dynamic_index_in_dim(w, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(take, params, is_leaf=_is_matrix)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: Any, spec: jax.P) -> jax.Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), spec)


@functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for all equal blocks.
def _run_block(
    config: BlockConfig,
    options: LayerOptions,
    params: Tree,
    x: jax.Array,
    context: Context,
    cache: Any,
    layer: jax.Array,
) -> tuple[jax.Array, Any]:
    block = Block(config, x.shape[-1], options)
    nnx.update(block, params)
    return block.decode(x, context, cache, layer)
