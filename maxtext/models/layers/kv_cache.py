"""Attention's paged cache of keys and values, in portable JAX."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxtext.models.layers.paging import PAGE, CacheSize, Chunk, Forks, Step, abstract_pool
from maxtext.parallel import axes
from maxtext.parallel.attention import sharded_attention
from maxtext_kernels import masks, scores
from maxtext_kernels.operands import Masking, Options

_PAGES_AT_A_TIME = 4  # Of each row, in a step. Only so many are ever gathered from the pool.
_POOL_AXES = None, None, None, "heads", None


class Rule(NamedTuple):
    """The settings of a layer's attention that a cache needs in order to compute it."""

    options: Options
    backend: str
    window: int  # 0: none.
    sinks: jax.Array | None = None  # float32 [H], as in `sharded_attention`.


class KeyValueCache(NamedTuple):
    """The keys and values of several equal layers. Both are [layers, pages, PAGE, K, D]."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def shapes(cls, size: CacheSize, heads: int, head_size: int, dtype: str) -> "KeyValueCache":
        """Returns the abstract cache. It is split by heads, and whole along the other mesh axes."""
        shape = size.layers, size.pages, PAGE, heads, head_size
        pool = abstract_pool(shape, dtype, axes.spec(shape, _POOL_AXES))
        return cls(pool, pool)  # type: ignore[arg-type]

    def attend(
        self,
        layer: jax.Array,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        place: Chunk | Step,
        rule: Rule,
    ) -> tuple[jax.Array, "KeyValueCache"]:
        """Stores the keys and values of new tokens, each of which attends to its row so far.

        q is [tokens, H, D], and k and v are [tokens, K, D]. Returns the output, like q, and the
        new cache.
        """
        at = layer, place.pages, place.positions % PAGE
        keys, values = (
            axes.constrain(pool.at[at].set(axes.constrain(new, None, "heads", None)), *_POOL_AXES)
            for pool, new in zip(self, (k, v), strict=True)
        )
        cache = KeyValueCache(keys, values)
        if isinstance(place, Chunk):
            return _attend_chunk(cache, layer, q, k, v, place, rule), cache
        out = attend_step(lambda pages: (keys[layer, pages], values[layer, pages]), q, place, rule)
        return out, cache


def copy_pages(pool: jax.Array, forks: Forks) -> jax.Array:
    """Returns the pool, [layers, pages, ...], with the forks' pages copied in every layer."""

    def copy(index: jax.Array, pool: jax.Array) -> jax.Array:
        page = jax.lax.dynamic_slice_in_dim(pool, forks.source_pages[index], 1, axis=1)
        return jax.lax.dynamic_update_slice_in_dim(pool, page, forks.target_pages[index], axis=1)

    return jax.lax.fori_loop(0, len(forks.source_pages), copy, pool)


def chunk_row(pool: jax.Array, layer: jax.Array, new: jax.Array, chunk: Chunk) -> jax.Array:
    """Returns one packed row, [1, S, K, D]: the cached tokens, the chunk's own, and zeros."""
    cached = chunk.positions[0]
    old = jnp.concatenate([pool[layer, chunk.first_table].reshape(-1, *new.shape[1:]), new])
    old = jnp.where((jnp.arange(len(old)) < cached)[:, None, None], old, 0)  # It may hold a NaN.
    return jax.lax.dynamic_update_slice_in_dim(old, new, cached, 0)[None]


def chunk_masking(chunk: Chunk, window: int = 0) -> Masking:
    """Returns what the chunk's queries see of the row that `chunk_row` makes."""
    cached = chunk.positions[0]
    slots = jnp.arange(len(chunk.first_table) * PAGE + len(chunk.tokens), dtype=jnp.int32)
    own_ends = cached + chunk.ends()
    ends = jnp.where(slots < cached, own_ends[0], slots + 1)
    ends = jax.lax.dynamic_update_slice_in_dim(ends, own_ends, cached, 0)[None]
    return Masking(masks.window(ends, window) if window else ends, cached)


def _attend_chunk(
    cache: KeyValueCache,
    layer: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    chunk: Chunk,
    rule: Rule,
) -> jax.Array:
    """Runs training's attention op on one packed row: the cached tokens, and then the chunk."""
    keys, values = (chunk_row(pool, layer, x, chunk) for pool, x in zip(cache, (k, v), strict=True))
    masking = chunk_masking(chunk, rule.window)
    return sharded_attention(
        q[None], keys, values, masking, rule.options, rule.backend, sinks=rule.sinks
    )[0]


class _Softmax(NamedTuple):
    """A softmax over the keys so far, in float32. G query heads share a key-value head."""

    greatest: jax.Array  # [R, K, G, 1], of the scores.
    total: jax.Array  # [R, K, G, 1], of exp(score - greatest).
    out: jax.Array  # [R, K, G, D], the values weighted by the same.


def attend_step(
    read: Callable[[jax.Array], tuple[jax.Array, jax.Array]], q: jax.Array, step: Step, rule: Rule
) -> jax.Array:
    """Attends for one query of each row, walking along the page tables as far as the longest goes.

    `read` returns the keys and the values of some pages, each [..., PAGE, K, size]. The leading
    pages that all active rows share are read once for all of them.
    """
    rows, heads, size = q.shape
    kv_heads, value_size = jax.eval_shape(read, step.tables)[1].shape[-2:]
    span = _PAGES_AT_A_TIME * PAGE
    q = q.reshape(rows, kv_heads, heads // kv_heads, size)
    tables = jnp.pad(step.tables, ((0, 0), (0, -step.tables.shape[1] % _PAGES_AT_A_TIME)))
    tables = tables.reshape(rows, -1, _PAGES_AT_A_TIME)
    last = jnp.where(step.active, step.positions, -1)
    first = jnp.maximum(last + 1 - rule.window, 0) if rule.window else jnp.zeros_like(last)
    common = tables[step.active.argmax()]

    def add_span(is_shared: bool, index: jax.Array, so_far: _Softmax) -> _Softmax:
        pages, r = (common[index], "") if is_shared else (tables[:, index], "r")
        k, v = (x.reshape(*pages.shape[:-1], span, kv_heads, -1) for x in read(pages))
        slots = index * span + jnp.arange(span)
        sees = (first[:, None] <= slots) & (slots <= last[:, None])
        # A used page may hold a NaN, which a weight of 0 would not hide.
        v = jnp.where((sees.any(0) if is_shared else sees)[..., None, None], v, 0)
        dots = jnp.einsum(f"rkgd,{r}skd->rkgs", q, k, preferred_element_type=jnp.float32)
        masked = scores.capped(dots, rule.options) * scores.unit(rule.options)
        masked = jnp.where(sees[:, None, None], masked, -jnp.inf)
        greatest = jnp.maximum(so_far.greatest, masked.max(-1, keepdims=True))
        odds, kept = jnp.exp(masked - greatest), jnp.exp(so_far.greatest - greatest)
        out = jnp.einsum(
            f"rkgs,{r}skd->rkgd", odds.astype(v.dtype), v, preferred_element_type=jnp.float32
        )
        total = kept * so_far.total + odds.sum(-1, keepdims=True)
        return _Softmax(greatest, total, kept * so_far.out + out)

    start = jnp.where(step.active, first, tables.size * PAGE).min() // span
    stop = last.max() // span + 1
    agrees = ((tables == common).all(-1) | ~step.active[:, None]).all(0)
    shared = jnp.clip(jnp.cumprod(agrees).sum(), start, jnp.maximum(start, stop))
    zero = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    softmax = _Softmax(zero + jnp.finfo(jnp.float32).min, zero, zero.repeat(value_size, -1))
    if rule.sinks is not None:  # A sink is a first key, whose value is 0.
        softmax = _Softmax(zero + rule.sinks.reshape(zero.shape[1:]), zero + 1, softmax.out)
    softmax = jax.lax.fori_loop(start, shared, functools.partial(add_span, True), softmax)
    softmax = jax.lax.fori_loop(shared, stop, functools.partial(add_span, False), softmax)
    out = jnp.where(step.active[:, None, None, None], softmax.out / softmax.total, 0)
    return out.astype(q.dtype).reshape(rows, heads, value_size)
