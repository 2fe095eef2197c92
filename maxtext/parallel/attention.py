"""Runs the attention op on each device's own rows and heads, with context parallelism.

Context parallelism splits each row's tokens over the mesh's `context` axis. Batches are not
reordered for that: only attention moves data between those shards.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from maxtext.parallel import axes
from maxtext_kernels import dispatch
from maxtext_kernels.operands import Masking, Options

Attend = Callable[[jax.Array, jax.Array, jax.Array, Masking], Any]


def sharded_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    backend: str,
    return_logsumexp: bool = False,
    sinks: jax.Array | None = None,
) -> Any:
    """Runs `dispatch.attend` under shard_map, and takes the same arguments.

    Without shard_map, XLA would gather a custom kernel's operands onto every device. If `masking`
    has an offset, as in decoding, there are few queries, and they are not split over `context`.

    `sinks`, float32 [H], are attention sinks: one more score for each head, with no value.
    """
    if sinks is not None:
        out, logsumexp = sharded_attention(q, k, v, masking, options, backend, True)
        out = (out * jax.nn.sigmoid(logsumexp - sinks)[..., None]).astype(out.dtype)
        return (out, jnp.logaddexp(logsumexp, sinks)) if return_logsumexp else out
    attend = functools.partial(
        dispatch.attend, options=options, backend=backend, return_logsumexp=return_logsumexp
    )
    head_shards = axes.size("tensor")
    pieces = axes.size("context") if masking.offset is None else 1
    run: Attend = attend
    if pieces > 1:
        masking = dataclasses.replace(masking, is_causal=False)  # This rules out cuDNN.
        if q.shape[2] % (head_shards * pieces) == 0:
            head_shards *= pieces
            run = functools.partial(_by_heads, attend)
        else:
            run = functools.partial(_by_queries, attend)
    # With fewer key-value heads than shards, each shard gets a copy of the one that it needs.
    copies = math.lcm(k.shape[2], head_shards) // k.shape[2]
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    (rows,) = axes.spec(q.shape[:1], ["batch"])
    heads = PartitionSpec(rows, "context" if pieces > 1 else None, "tensor")
    by_row = jax.tree.map(lambda x: PartitionSpec(rows) if jnp.ndim(x) else jax.P(), masking)
    specs = heads, heads, heads, by_row
    return jax.shard_map(run, in_specs=specs, out_specs=heads, check_vma=False)(q, k, v, masking)


def _by_heads(attend: Attend, q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking) -> Any:
    """Gives each device whole rows for some of the heads (Ulysses), so all have equal work."""
    q, k, v = (jax.lax.all_to_all(x, "context", 2, 1, tiled=True) for x in (q, k, v))
    return jax.lax.all_to_all(attend(q, k, v, masking), "context", 1, 2, tiled=True)


def _by_queries(attend: Attend, q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking) -> Any:
    """Gathers all keys onto each device, which keeps a share of the queries.

    Later queries see more keys. To balance the work, each device first trades the second half of
    its queries for that of its mirror image: the first device with the last, and so on.
    """
    k, v = (jax.lax.all_gather(x, "context", axis=1, tiled=True) for x in (k, v))
    count, index, length = jax.lax.axis_size("context"), jax.lax.axis_index("context"), q.shape[1]
    mirrored = [(i, count - 1 - i) for i in range(count)]
    trade = functools.partial(jax.lax.ppermute, axis_name="context", perm=mirrored)
    half = length // 2

    def attend_from(offset: jax.Array, queries: jax.Array) -> Any:
        return attend(queries, k, v, dataclasses.replace(masking, offset=offset))

    own = attend_from(index * length, q[:, :half])
    traded = attend_from((count - 1 - index) * length + half, trade(q[:, half:]))
    return jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=1), own, trade(traded))
