"""The reference backend: dense attention, which the other backends are tested against.

It holds the scores of all T queries and S keys in memory at once.
"""

import jax
import jax.numpy as jnp

from maxtext_kernels.operands import Masking, Options, Results


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Returns the output and the log-sum-exp by the dense formula, which JAX differentiates."""
    batch, queries, heads, size = q.shape
    keys, kv_heads = k.shape[1:3]
    position = (masking.offset[:, None] + jnp.arange(queries))[:, :, None]
    visible = (jnp.arange(keys) <= position) & (position < masking.ends[:, None, :])  # [B, T, S]
    if masking.depths is not None:
        depth = jnp.take_along_axis(masking.depths, position[..., 0], axis=1)[:, :, None]
        visible &= depth - masking.depths[:, None, :] < masking.window

    grouped = q.reshape(batch, queries, kv_heads, heads // kv_heads, size)
    scores = jnp.einsum("BTKGD,BSKD->BKGTS", grouped, k, preferred_element_type=jnp.float32)
    scores *= options.scale
    if options.soft_cap:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    out = jnp.einsum("BKGTS,BSKD->BTKGD", weights, v, preferred_element_type=jnp.float32)
    logsumexp = jax.nn.logsumexp(scores, axis=-1).reshape(batch, heads, queries)
    return Results(out.reshape(batch, queries, heads, v.shape[3]).astype(q.dtype), logsumexp)
