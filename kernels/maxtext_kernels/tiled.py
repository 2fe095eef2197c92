"""What the tiled backends share: the custom VJP over two passes, and padding to whole tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext_kernels.operands import Gradients, Masking, Options, Results

# A remat policy that saves this name runs the forward kernel once.
RESIDUALS = "attention_residuals"
# The running maximum starts finite, so a query that has seen no key gets exp(-inf), not a NaN.
NO_MAXIMUM = -1e30

Arrays = tuple[jax.Array, ...]
Tree = TypeVar("Tree")


class Passes(NamedTuple):
    """A backend's forward and backward kernels.

    Attributes:
      forward: `(q, k, v, masking, options) -> Results`. A padding query that sees no key must get
        finite results.
      backward: `(q, k, v, masking, options, results, cotangents) -> Gradients`. `results` are
        just as `forward` returned them. `cotangents.logsumexp` is always that of base e.
      log_base: the base of the log-sum-exp that `forward` returns and `backward` reads. Only the
        caller's copy is converted to base e, so nothing is rounded between the passes.
    """

    forward: Callable[[jax.Array, jax.Array, jax.Array, Masking, Options], Results]
    backward: Callable[
        [jax.Array, jax.Array, jax.Array, Masking, Options, Results, Results], Gradients
    ]
    log_base: float = math.e


def attention(
    passes: Passes, q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    """Runs the passes as one differentiable function. The log-sum-exp comes back in base e."""
    q, k, v, masking = _vary_together((q, k, v, masking))
    return _attention(passes, q, k, v, masking, options)


def padded_attention(
    passes: Passes,
    tiles: tuple[int, int],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
) -> Results:
    """Like `attention`, for passes that need whole tiles, at least one query and a positive scale.

    The queries are padded to a multiple of `tiles[0]`, and the keys to a multiple of `tiles[1]`.
    """
    if q.size == 0:
        return forward_templates(q, v)
    # A kernel may take the maximum before it scales. Only the sign goes into q, which is exact.
    if options.scale < 0:
        q, options = -q, dataclasses.replace(options, scale=-options.scale)
    elif options.scale == 0:
        q, options = q * 0, dataclasses.replace(options, scale=1.0)
    queries, (query_tile, key_tile) = q.shape[1], tiles
    masking = pad_keys(masking, key_tile)  # A padding query gets no gradient.
    q, k, v = pad(q, query_tile), pad(k, key_tile), pad(v, key_tile)
    results = attention(passes, q, k, v, masking, options)
    return Results(results.out[:, :queries], results.logsumexp[:, :, :queries])


def softmax_mean(results: Results, cotangents: Results) -> jax.Array:
    """Returns `mean`, float32 [B, H, T], in `d_scores = weights * (d_weights - mean)`.

    For the output it is the weighted mean of `d_weights`, which equals out . d_out. The gradient
    of the log-sum-exp by the scores is the weights, so its cotangent is subtracted from that.
    """
    out, d_out = results.out.astype(jnp.float32), cotangents.out.astype(jnp.float32)
    return (out * d_out).sum(-1).swapaxes(1, 2) - cotangents.logsumexp


def tile_size(length: int, least: int, greatest: int) -> int:
    """Returns a multiple of `least`, up to `greatest`, that covers `length` in the fewest tiles
    and with the least padding."""
    count = max(1, -(-length // greatest))
    return max(1, -(-length // (count * least))) * least


def forward_templates(q: jax.Array, v: jax.Array) -> Results:
    """Returns arrays that declare the types of a forward kernel's results.

    Their values mean nothing. They are made from q so that under shard_map they vary as q does.
    """
    return Results(q[..., : v.shape[3]], q[..., 0].swapaxes(1, 2).astype(jnp.float32))


def _vary_together(tree: Tree, *others: jax.Array) -> Tree:
    """Under shard_map, marks each leaf as varying over every mesh axis that any array here does.

    The transpose of that mark sums the gradient of an operand that the shards share.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves((tree, others))))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(axes - varying(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def pad(x: jax.Array, multiple: int, axis: int = 1) -> jax.Array:
    """Returns x with zeros appended along an axis, up to a multiple of this length."""
    return jnp.pad(x, [(0, -n % multiple if i == axis else 0) for i, n in enumerate(x.shape)])


def pad_keys(masking: Masking, multiple: int) -> Masking:
    """Returns the masking with keys appended up to a multiple. Their end is 0, so none is seen."""
    depths = None if masking.depths is None else pad(masking.depths, multiple)
    return dataclasses.replace(masking, ends=pad(masking.ends, multiple), depths=depths)


def widen(x: jax.Array, size: int) -> jax.Array:
    """Returns [B, length, heads, D] with zeros appended to each head. They change no dot."""
    return pad(x, size, axis=3)


_Residuals = tuple[jax.Array, jax.Array, jax.Array, Masking, Results]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def _attention(
    passes: Passes, q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> Results:
    results, _ = _forward(passes, q, k, v, masking, options)
    return results


def _forward(
    passes: Passes, q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> tuple[Results, _Residuals]:
    results = _vary_together(passes.forward(q, k, v, masking, options), q)
    results = jax.tree.map(lambda x: checkpoint_name(x, RESIDUALS), results)
    residuals = q, k, v, masking, results
    if passes.log_base != math.e:
        results = Results(results.out, results.logsumexp * math.log(passes.log_base))
    return results, residuals


def _backward(
    passes: Passes, options: Options, residuals: _Residuals, cotangents: Results
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, masking, results = residuals
    gradients = passes.backward(q, k, v, masking, options, results, cotangents)
    d_q, d_k, d_v = _vary_together(gradients, q)
    return d_q, d_k, d_v, None


_attention.defvjp(_forward, _backward)
