"""Blockwise attention in plain JAX: any device, dtype and head size, in linear memory.

All rows and heads go through a tile together, so it is skipped only if it is empty in every row.
G is the query heads of one key-value head.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maxtext_kernels import schedule, tiled
from maxtext_kernels.tiled import Arrays

MAX_TILE = 512
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, offset: jax.Array, scale: float
) -> jax.Array:
    return tiled.attention(_PASSES, _tiles(q, k), q, k, v, mask, offset, scale)


def _tiles(q: jax.Array, k: jax.Array) -> tuple[int, int]:
    return tiled.tile_size(q.shape[1], 1, MAX_TILE), tiled.tile_size(k.shape[1], 1, MAX_TILE)


def _split(x: jax.Array, tile: int, kv_heads: int) -> jax.Array:
    """[B, length, heads, ...] as [tiles, B, K, G, tile, ...]."""
    x = x.reshape(len(x), -1, tile, kv_heads, x.shape[2] // kv_heads, *x.shape[3:])
    return jnp.moveaxis(x, (1, 2), (0, 4))


def _join(x: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, (0, 4), (1, 2)).reshape(like.shape).astype(like.dtype)


def _for_each_tile(
    visit: Callable[[Any, Any, jax.Array, Arrays], Arrays],
    sums: Arrays,
    scale: float,
    q: jax.Array,
    k: jax.Array,
    mask: jax.Array,
    offset: jax.Array,
) -> Arrays:
    """Calls `visit(query tile, key tile, masked scores, sums)`. q and k are already split."""
    query_tile, key_tile = q.shape[4], k.shape[4]
    kinds = schedule.tile_kinds(mask, offset, len(q) * query_tile, query_tile, key_tile)
    indices, count = schedule.visits((kinds != schedule.EMPTY).any(0))

    def step(number: jax.Array, sums: Arrays) -> Arrays:
        i, j = jnp.divmod(indices[number], len(k))
        position = offset[:, None, None] + i * query_tile + jnp.arange(query_tile)[:, None]
        end = jax.lax.dynamic_slice_in_dim(mask, j * key_tile, key_tile, axis=1)[:, None]
        seen = schedule.visible(position, j * key_tile + jnp.arange(key_tile), end)
        scores = _product("BKGTD,BKSD->BKGTS", q[i], k[j, :, :, 0]) * scale
        return visit(i, j, jnp.where(seen[:, None, None], scores, -jnp.inf), sums)

    return jax.lax.fori_loop(0, count, step, sums)


def _forward(scale: float, q: jax.Array, k: jax.Array, v: jax.Array, *masking: jax.Array) -> Arrays:
    (query_tile, key_tile), kv_heads = _tiles(q, k), k.shape[2]
    queries = _split(q, query_tile, kv_heads)
    keys, values = (_split(x, key_tile, kv_heads) for x in (k, v))

    def visit(i: Any, j: Any, scores: jax.Array, sums: Arrays) -> Arrays:
        out, total, maximum = (x[i] for x in sums)
        greatest = jnp.maximum(maximum, scores.max(-1, keepdims=True))
        weights, factor = jnp.exp(scores - greatest), jnp.exp(maximum - greatest)
        added = _product("BKGTS,BKSD->BKGTD", weights.astype(v.dtype), values[j, :, :, 0])
        new = out * factor + added, total * factor + weights.sum(-1, keepdims=True), greatest
        return tuple(x.at[i].set(part) for x, part in zip(sums, new, strict=True))

    zeros = jnp.zeros_like(queries, jnp.float32)
    start = zeros, zeros[..., :1], zeros[..., :1] + tiled.NO_MAXIMUM
    out, total, maximum = _for_each_tile(visit, start, scale, queries, keys, *masking)
    logsumexp = jnp.where(total == 0, 0, maximum + jnp.log(total))
    out = _join(out / jnp.where(total == 0, 1, total), q)
    return out, _join(logsumexp, q[..., 0].astype(jnp.float32)).swapaxes(1, 2)


def _backward(scale: float, q: jax.Array, k: jax.Array, v: jax.Array, *others: jax.Array) -> Arrays:
    mask, offset, *statistics, d_out = others
    (query_tile, key_tile), kv_heads = _tiles(q, k), k.shape[2]
    queries, d_outs, logsumexp, mean = (
        _split(x, query_tile, kv_heads)
        for x in (q, d_out, *(x.swapaxes(1, 2)[..., None] for x in statistics))
    )
    keys, values = (_split(x, key_tile, kv_heads) for x in (k, v))

    def visit(i: Any, j: Any, scores: jax.Array, sums: Arrays) -> Arrays:
        d_q, d_k, d_v = sums
        weights = jnp.exp(scores - logsumexp[i])
        d_weights = _product("BKGTD,BKSD->BKGTS", d_outs[i], values[j, :, :, 0])
        d_scores = (weights * (d_weights - mean[i])).astype(q.dtype)
        over_queries = functools.partial(_product, "BKGTS,BKGTD->BKSD")
        return (
            d_q.at[i].set(d_q[i] + _product("BKGTS,BKSD->BKGTD", d_scores, keys[j, :, :, 0])),
            d_k.at[j].set(d_k[j] + over_queries(d_scores, queries[i])[:, :, None]),
            d_v.at[j].set(d_v[j] + over_queries(weights.astype(q.dtype), d_outs[i])[:, :, None]),
        )

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (queries, keys, values))
    d_q, d_k, d_v = _for_each_tile(visit, zeros, scale, queries, keys, mask, offset)
    return _join(d_q * scale, q), _join(d_k * scale, k), _join(d_v, v)


_PASSES = tiled.Passes(_forward, _backward)
