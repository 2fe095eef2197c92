"""What the kernels share: padding to whole tiles, and joining two passes into one function."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# A remat policy that saves this name runs the forward kernel once.
RESIDUALS = "attention_residuals"
# The running maximum starts finite, so a query that has seen no key gets exp(-inf), not a NaN.
NO_MAXIMUM = -1e30

Arrays = tuple[jax.Array, ...]


class Passes(NamedTuple):
    """Both take the scale, q, k, v, the mask and the offsets, at lengths of whole tiles."""

    # Returns the output and the logsumexp, [B, H, T]. Both are 0 for a query that sees no key.
    forward: Callable[..., Arrays]
    # Also takes the logsumexp, out . d_out in the same shape, and d_out. Returns d_q, d_k and d_v.
    backward: Callable[..., Arrays]


def attention(
    passes: Passes,
    tiles: tuple[int, int],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    offset: jax.Array,
    scale: float,
) -> jax.Array:
    """`tiles` are what the numbers of queries and of keys must be multiples of."""
    if q.size == 0:
        return q
    if scale <= 0:  # A kernel may take the maximum before it scales.
        q, scale = q * scale, 1.0
    # No query sees a padding key, whose mask is 0. A padding query gets no gradient.
    padded = _pad(q, tiles[0]), *(_pad(x, tiles[1]) for x in (k, v, mask))
    return _attention(passes, scale, *vary_together(*padded, offset))[:, : q.shape[1]]


def tile_size(length: int, least: int, greatest: int) -> int:
    """A multiple of `least` that covers the length in few tiles, with little padding."""
    count = max(1, -(-length // greatest))
    return max(1, -(-length // (count * least))) * least


def vary_together(*arrays: jax.Array) -> Arrays:
    """Under shard_map, marks each array as varying over every mesh axis that any of them does.

    The transpose of that mark sums the gradient of an operand that the shards share.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    axes = frozenset().union(*varying)
    return tuple(
        jax.lax.pcast(x, tuple(axes - own), to="varying") if axes - own else x
        for x, own in zip(arrays, varying, strict=True)
    )


def like_statistics(q: jax.Array) -> jax.Array:
    """Lends its type to a [B, H, T] result."""
    return q[..., 0].swapaxes(1, 2).astype(jnp.float32)


def _pad(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(passes: Passes, scale: float, *operands: jax.Array) -> jax.Array:
    return _forward(passes, scale, *operands)[0]


def _forward(passes: Passes, scale: float, *operands: jax.Array) -> tuple[jax.Array, Arrays]:
    results = vary_together(operands[0], *passes.forward(scale, *operands))[1:]
    out, logsumexp = (checkpoint_name(x, RESIDUALS) for x in results)
    return out, (*operands, out, logsumexp)


def _backward(
    passes: Passes, scale: float, residuals: Arrays, d_out: jax.Array
) -> tuple[jax.Array | None, ...]:
    *operands, out, logsumexp = residuals
    mean = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    gradients = passes.backward(scale, *operands, logsumexp, mean, d_out)
    return *vary_together(out, *gradients)[1:], None, None


_attention.defvjp(_forward, _backward)
