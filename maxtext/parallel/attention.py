"""Attention on each device's own rows and heads, and across the devices that share a row.

Batches stay in their natural order: only attention moves data between the `context` shards.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import maxtext_kernels
from maxtext.parallel import axes

Attend = Callable[..., jax.Array]


def sharded_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    scale: float,
    backend: str,
    offset: jax.Array | None = None,
) -> jax.Array:
    """Left to itself, XLA would gather the operands of a custom call onto every device.

    An offset is for generating: a few queries, which are not split.
    """
    attend = functools.partial(maxtext_kernels.attention, scale=scale, backend=backend)
    head_shards, pieces = axes.size("tensor"), axes.size("context") if offset is None else 1

    def on_device(*arrays: jax.Array) -> jax.Array:
        return attend(*arrays[:4], offset=arrays[4])

    run: Attend
    if pieces > 1 and q.shape[2] % (head_shards * pieces) == 0:
        head_shards *= pieces
        run = functools.partial(_by_heads, attend)
    else:
        run = functools.partial(_by_queries, attend) if pieces > 1 else on_device
    # With fewer key-value heads than shards, each shard gets a copy of the one that it needs.
    copies = math.lcm(k.shape[2], head_shards) // k.shape[2]
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    (rows,) = axes.spec(q.shape[:1], ["batch"])
    heads = PartitionSpec(rows, "context" if pieces > 1 else None, "tensor")
    specs = heads, heads, heads, PartitionSpec(rows), PartitionSpec()
    # cuDNN is chosen only for plain causal rows.
    masking: tuple[Any, Any] = None if backend == "cudnn" else mask, offset
    return jax.shard_map(run, in_specs=specs, out_specs=heads, check_vma=False)(q, k, v, *masking)


def _by_heads(attend: Attend, *arrays: jax.Array) -> jax.Array:
    """Each device takes the whole row for some of the heads, which balances any mask."""
    whole = (jax.lax.all_to_all(x, "context", 2, 1, tiled=True) for x in arrays[:3])
    return jax.lax.all_to_all(attend(*whole, arrays[3]), "context", 1, 2, tiled=True)


def _by_queries(attend: Attend, q: jax.Array, *others: jax.Array) -> jax.Array:
    """Each device gathers all keys. Later queries see more of them, so each first trades the
    second half of its own for that of its mirror image: the first with the last, and so on."""
    k, v = (jax.lax.all_gather(x, "context", axis=1, tiled=True) for x in others[:2])
    count, index, length = jax.lax.axis_size("context"), jax.lax.axis_index("context"), q.shape[1]
    mirrored = [(i, count - 1 - i) for i in range(count)]
    trade = functools.partial(jax.lax.ppermute, axis_name="context", perm=mirrored)
    half = length // 2
    own = attend(q[:, :half], k, v, others[2], offset=index * length)
    traded = attend(trade(q[:, half:]), k, v, others[2], offset=(count - 1 - index) * length + half)
    return jnp.concatenate([own, trade(traded)], axis=1)
