"""Cross entropy on tiles of tokens: the logits never exist whole.

It runs under shard_map. The head is gathered once, and stays split over `tensor` by
vocabulary; inside the loop only numbers of one token each cross devices. (With a plain scan, XLA
gathers the head and reduces its gradient on every tile.) The gradient is made while each tile's
logits are at hand, so no product is computed twice.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from maxtext.models.model import Head
from maxtext.parallel import axes
from maxtext.parallel.products import contract

TILE_LOGITS = 2**26  # The most that one device holds at a time: 256 MB.
_TOKENS = PartitionSpec(axes.ROWS, "context")


class TokenLosses(NamedTuple):
    cross_entropy: jax.Array  # [B, T], not weighted.
    logsumexp: jax.Array


def token_losses(hidden: jax.Array, head: Head, targets: jax.Array) -> TokenLosses:
    """For evaluation: it has no gradient."""
    layout = _Layout.of(head)

    def on_device(hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> TokenLosses:
        kernel = layout.gather(kernel)
        tiles = layout.tiles(kernel, hidden, targets)
        losses = jax.lax.map(lambda tile: _tile_losses(layout, kernel, *tile)[0], tiles)
        return TokenLosses(*(_untile(x, targets.shape) for x in losses))

    specs = (_TOKENS, layout.spec, _TOKENS)
    run = jax.shard_map(on_device, in_specs=specs, out_specs=_TOKENS, check_vma=False)
    return run(*jax.lax.stop_gradient((hidden, head.kernel)), targets)


def summed_loss(
    hidden: jax.Array, head: Head, targets: jax.Array, weights: jax.Array, z_multiplier: float
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of cross entropy + z_multiplier * logsumexp^2, and its second term alone.

    Only the first result has a gradient.
    """
    return _summed_loss(head.tied, z_multiplier, hidden, head.kernel, targets, weights)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How the head lies on the mesh."""

    vocab_axis: int
    spec: PartitionSpec

    @staticmethod
    def of(head: Head) -> "_Layout":
        names = ("vocab", "embed") if head.tied else ("embed", "vocab")
        return _Layout(names.index("vocab"), axes.spec(head.kernel.shape, names))

    @property
    def embed_axis(self) -> int:
        return 1 - self.vocab_axis

    @property
    def vocab_shards(self) -> tuple[str, ...]:
        return ("tensor",) if self.spec[self.vocab_axis] else ()

    @property
    def embed_shards(self) -> tuple[str, ...]:
        shards = self.spec[self.embed_axis] or ()
        return (shards,) if isinstance(shards, str) else shards

    def gather(self, kernel: jax.Array) -> jax.Array:
        if not self.embed_shards:
            return kernel
        return jax.lax.all_gather(kernel, self.embed_shards, axis=self.embed_axis, tiled=True)

    def reduce(self, d_kernel: jax.Array) -> jax.Array:
        if shards := self.embed_shards:
            d_kernel = jax.lax.psum_scatter(
                d_kernel, shards, scatter_dimension=self.embed_axis, tiled=True
            )
        others = [axis for axis in (*axes.ROWS, "context") if axis not in shards]
        return jax.lax.psum(d_kernel, axes.split(*others))

    def tiles(self, kernel: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        """Each [B, T, ...] as [tiles, tokens, ...], padded with zeros."""
        tokens = arrays[0].shape[0] * arrays[0].shape[1]
        count = -(-tokens // max(1, TILE_LOGITS // kernel.shape[self.vocab_axis]))
        flat = [x.reshape(tokens, *x.shape[2:]) for x in arrays]
        padded = [jnp.pad(x, [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 1)) for x in flat]
        return tuple(x.reshape(count, -1, *x.shape[1:]) for x in padded)


def _untile(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x.reshape(-1, *shape[2:])[: shape[0] * shape[1]].reshape(shape)


def _tile_losses(
    layout: _Layout, kernel: jax.Array, hidden: jax.Array, targets: jax.Array
) -> tuple[TokenLosses, jax.Array, jax.Array]:
    """Also returns this device's logits, and the targets as indices into them."""
    shards = layout.vocab_shards
    logits = contract(hidden, 1, kernel, layout.embed_axis)
    local = targets - jax.lax.axis_index(shards) * logits.shape[1] if shards else targets
    greatest = jax.lax.pmax(logits.max(1), shards)
    total = jax.lax.psum(jnp.exp(logits - greatest[:, None]).sum(1), shards)
    logsumexp = greatest + jnp.log(total)
    chosen = logits.at[jnp.arange(len(local)), local].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )
    return TokenLosses(logsumexp - jax.lax.psum(chosen, shards), logsumexp), logits, local


def _sums(
    losses: TokenLosses, weights: jax.Array, z_multiplier: float
) -> tuple[jax.Array, jax.Array]:
    z_loss = z_multiplier * jnp.sum(weights * losses.logsumexp**2)
    return jnp.sum(weights * losses.cross_entropy) + z_loss, z_loss


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _summed_loss(
    tied: bool,
    z_multiplier: float,
    hidden: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    return _sums(token_losses(hidden, Head(kernel, tied), targets), weights, z_multiplier)


def _forward(
    tied: bool,
    z_multiplier: float,
    hidden: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    layout = _Layout.of(Head(kernel, tied))

    def on_device(
        hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
    ) -> tuple[TokenLosses, jax.Array, jax.Array]:
        kernel = layout.gather(kernel)
        d_kernel, per_tile = jax.lax.scan(
            functools.partial(_tile_gradients, layout, z_multiplier, kernel),
            jnp.zeros(kernel.shape, jnp.float32),
            layout.tiles(kernel, hidden, targets, weights),
        )
        losses, d_hidden = per_tile
        return (
            TokenLosses(*(_untile(x, targets.shape) for x in losses)),
            jax.lax.psum(_untile(d_hidden, hidden.shape), layout.vocab_shards).astype(hidden.dtype),
            layout.reduce(d_kernel).astype(kernel.dtype),
        )

    losses, d_hidden, d_kernel = jax.shard_map(
        on_device,
        in_specs=(_TOKENS, layout.spec, _TOKENS, _TOKENS),
        out_specs=(_TOKENS, _TOKENS, layout.spec),
        check_vma=False,
    )(hidden, kernel, targets, weights)
    return _sums(losses, weights, z_multiplier), (d_hidden, d_kernel)


def _tile_gradients(
    layout: _Layout,
    z_multiplier: float,
    kernel: jax.Array,
    d_kernel: jax.Array,
    tile: tuple[jax.Array, ...],
) -> tuple[jax.Array, tuple[TokenLosses, jax.Array]]:
    hidden, targets, weights = tile
    losses, logits, local = _tile_losses(layout, kernel, hidden, targets)
    logsumexp = losses.logsumexp[:, None]
    is_target = jnp.arange(logits.shape[1]) == local[:, None]
    d_logits = jnp.exp(logits - logsumexp) * (1 + 2 * z_multiplier * logsumexp) - is_target
    d_logits = (d_logits * weights[:, None]).astype(kernel.dtype)
    left, right = (hidden, d_logits) if layout.vocab_axis else (d_logits, hidden)
    d_hidden = contract(d_logits, 1, kernel, layout.vocab_axis)
    return contract(left, 0, right, 0, add_to=d_kernel), (losses, d_hidden)


def _backward(
    tied: bool,
    z_multiplier: float,
    gradients: tuple[jax.Array, jax.Array],
    cotangents: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array | None, ...]:
    return *((x * cotangents[0]).astype(x.dtype) for x in gradients), None, None


_summed_loss.defvjp(_forward, _backward)
