"""Attention on each device's own rows and heads."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import maxtext_kernels
from maxtext.parallel import axes


def sharded_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, scale: float, backend: str
) -> jax.Array:
    """Left to itself, XLA would gather the operands of a custom call onto every device."""
    # With fewer key-value heads than shards, each shard gets a copy of the one that it needs.
    copies = math.lcm(k.shape[2], axes.size("tensor")) // k.shape[2]
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    heads = PartitionSpec(axes.ROWS, None, "tensor")
    return jax.shard_map(
        functools.partial(maxtext_kernels.attention, scale=scale, backend=backend),
        in_specs=(heads, heads, heads, PartitionSpec(axes.ROWS)),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, None if backend == "cudnn" else mask)  # It is chosen only for plain causal rows.
