"""The portable backend: blockwise attention in plain JAX, for any device, dtype and head size.

All rows and heads go through a tile together, so it is skipped only if it is empty in every row.
G is the number of query heads of one key-value head.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maxtext_kernels import schedule, scores, tiled
from maxtext_kernels.operands import Gradients, Masking, Options, Results
from maxtext_kernels.tiled import Arrays

MAX_TILE = 512
_matmul = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp, in memory that is linear in the length."""
    return tiled.padded_attention(_PASSES, _tiles(q, k), q, k, v, masking, options)


def _tiles(q: jax.Array, k: jax.Array) -> tuple[int, int]:
    return tiled.tile_size(q.shape[1], 1, MAX_TILE), tiled.tile_size(k.shape[1], 1, MAX_TILE)


def _split(x: jax.Array, tile: int, kv_heads: int) -> jax.Array:
    """Reshapes [B, length, heads, ...] to [tiles, B, K, G, tile, ...]."""
    x = x.reshape(len(x), -1, tile, kv_heads, x.shape[2] // kv_heads, *x.shape[3:])
    return jnp.moveaxis(x, (1, 2), (0, 4))


def _join(x: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `_split`, to the shape and dtype of `like`."""
    return jnp.moveaxis(x, (0, 4), (1, 2)).reshape(like.shape).astype(like.dtype)


def _for_each_tile(
    visit: Callable[[Any, Any, jax.Array, Arrays], Arrays],
    sums: Arrays,
    q: jax.Array,
    k: jax.Array,
    masking: Masking,
    options: Options,
) -> Arrays:
    """Calls `visit(query tile, key tile, dots, sums)`, with the dots capped and masked.

    q and k are already split.
    """
    query_tile, key_tile = q.shape[4], k.shape[4]
    kinds = schedule.tile_kinds(masking, len(q) * query_tile, query_tile, key_tile)
    indices, count = schedule.visits((kinds != schedule.EMPTY).any(0))
    arrays = schedule.mask_arrays(masking, len(q) * query_tile)

    def step(number: jax.Array, sums: Arrays) -> Arrays:
        i, j = jnp.divmod(indices[number], len(k))
        first = masking.offset[:, None, None] + i * query_tile
        position = first + jnp.arange(query_tile)[:, None]
        key = j * key_tile + jnp.arange(key_tile)

        def of_queries(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, i * query_tile, query_tile, 1)[:, :, None]

        def of_keys(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, j * key_tile, key_tile, 1)[:, None]

        seen = schedule.visible(position, key, of_keys(masking.ends))
        seen = schedule.within_window(seen, arrays, of_queries, of_keys)
        dots = scores.capped(_matmul("BKGTD,BKSD->BKGTS", q[i], k[j, :, :, 0]), options)
        return visit(i, j, jnp.where(seen[:, None, None], dots, -jnp.inf), sums)

    return jax.lax.fori_loop(0, count, step, sums)


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    (query_tile, key_tile), kv_heads = _tiles(q, k), k.shape[2]
    queries = _split(q, query_tile, kv_heads)
    keys, values = (_split(x, key_tile, kv_heads) for x in (k, v))

    def visit(i: Any, j: Any, dots: jax.Array, sums: Arrays) -> Arrays:
        masked = dots * scores.unit(options)
        out, total, maximum = (x[i] for x in sums)
        greatest = jnp.maximum(maximum, masked.max(-1, keepdims=True))
        weights, factor = jnp.exp(masked - greatest), jnp.exp(maximum - greatest)
        added = _matmul("BKGTS,BKSD->BKGTD", weights.astype(v.dtype), values[j, :, :, 0])
        new = out * factor + added, total * factor + weights.sum(-1, keepdims=True), greatest
        return tuple(x.at[i].set(part) for x, part in zip(sums, new, strict=True))

    zeros = jnp.zeros_like(queries[..., : v.shape[3]], jnp.float32)
    start = zeros, zeros[..., :1], zeros[..., :1] + tiled.NO_MAXIMUM
    out, total, maximum = _for_each_tile(visit, start, queries, keys, masking, options)
    logsumexp = jnp.where(total == 0, 0, maximum + jnp.log(total))
    out = _join(out / jnp.where(total == 0, 1, total), tiled.forward_templates(q, v).out)
    return Results(out, _join(logsumexp, q[..., 0].astype(jnp.float32)).swapaxes(1, 2))


def _backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    results: Results,
    cotangents: Results,
) -> Gradients:
    (query_tile, key_tile), kv_heads = _tiles(q, k), k.shape[2]
    queries, d_outs = (_split(x, query_tile, kv_heads) for x in (q, cotangents.out))
    logsumexp, mean = (
        _split(x.swapaxes(1, 2)[..., None], query_tile, kv_heads)
        for x in (results.logsumexp, tiled.softmax_mean(results, cotangents))
    )
    keys, values = (_split(x, key_tile, kv_heads) for x in (k, v))

    def visit(i: Any, j: Any, dots: jax.Array, sums: Arrays) -> Arrays:
        d_q, d_k, d_v = sums
        weights = jnp.exp(dots * scores.unit(options) - logsumexp[i])
        d_weights = _matmul("BKGTD,BKSD->BKGTS", d_outs[i], values[j, :, :, 0])
        d_scores = scores.through_cap(weights * (d_weights - mean[i]), dots, options).astype(
            q.dtype
        )
        over_queries = functools.partial(_matmul, "BKGTS,BKGTD->BKSD")
        return (
            d_q.at[i].set(d_q[i] + _matmul("BKGTS,BKSD->BKGTD", d_scores, keys[j, :, :, 0])),
            d_k.at[j].set(d_k[j] + over_queries(d_scores, queries[i])[:, :, None]),
            d_v.at[j].set(d_v[j] + over_queries(weights.astype(q.dtype), d_outs[i])[:, :, None]),
        )

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (queries, keys, values))
    d_q, d_k, d_v = _for_each_tile(visit, zeros, queries, keys, masking, options)
    return Gradients(_join(d_q * options.scale, q), _join(d_k * options.scale, k), _join(d_v, v))


_PASSES = tiled.Passes(_forward, _backward)
