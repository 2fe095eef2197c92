"""Computes a loss on a few tokens at a time, so that the [B, T, V] logits are never in memory.

A tile is N such tokens, and the head is the output layer. A loop makes each tile's logits, and
passes them to a `TileFunction`, which returns the loss and its gradient at once. So the backward
pass repeats no matmul. `summed` is the usual entry point.

The loop runs under shard_map. The head is gathered once, and stays split by vocabulary over
`tensor`, so inside the loop devices exchange only a few numbers for each token. With a plain scan,
XLA would gather the head and reduce its gradient on every tile.

A model's soft cap on its logits is handled here, in both passes, so a `TileFunction` can ignore it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from maxtext.models.model import Output
from maxtext.parallel import axes
from maxtext.parallel.matmul import contract
from maxtext.training.losses.tile_size import tiling
from maxtext.training.losses.vocabulary import ShardedVocabulary

Values = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Weighting:
    """The loss weights [N] of a tile's tokens, and the dtype that their gradient should have."""

    weights: jax.Array
    dtype: jnp.dtype

    def __call__(self, d_logits: jax.Array) -> jax.Array:
        """Multiplies the gradient of each token's loss, [N, V], by that token's weight."""
        return _weighted(d_logits, self.weights).astype(self.dtype)


# Takes the vocabulary, each model's logits [N, this device's part of V], a tile of `tokens`, the
# `settings` and the weighting. Returns arrays [N, k] by name, and the weighted gradient of the one
# named "loss" with respect to the first model's logits.
TileFunction = Callable[
    [ShardedVocabulary, list[jax.Array], Any, Any, Weighting], tuple[Values, Any]
]


def per_token(
    function: TileFunction,
    outputs: Sequence[Output],
    tokens: Any,
    settings: Any = None,
    wanted: jax.Array | None = None,
) -> Values:
    """Returns the function's values for each token, [B, T, k]. They have no gradient.

    Args:
      function: what to compute on each tile.
      outputs: one for each model whose logits the function takes.
      tokens: a pytree of [B, T, ...], which is cut into tiles with the hidden states.
      settings: a pytree that every tile gets whole.
      wanted: bool [B, T]. Only these tokens' logits are made, and the others' values are 0.
    """
    return _run(function, jax.lax.stop_gradient(list(outputs)), tokens, settings, None, wanted)[0]


def with_gradient(
    function: TileFunction,
    outputs: list[Output],
    tokens: Any,
    settings: Any,
    weights: jax.Array,
    wanted: jax.Array | None = None,
) -> tuple[Values, Output]:
    """Returns the values of `per_token`, and the gradient of sum(weights * "loss").

    The gradient is with respect to the first output, and has its structure.
    """
    values, gradient = _run(function, outputs, tokens, settings, weights, wanted)
    assert gradient is not None
    return values, gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def summed(
    function: TileFunction, outputs: list[Output], tokens: Any, settings: Any, weights: jax.Array
) -> Values:
    """Returns the weighted sum of each of the function's values. Weights [B, T] may be negative.

    Only "loss" is differentiable, and only with respect to the first output. The other sums are for
    reports. Build a loss that needs more than this on `logprobs.token_logprobs`.
    """
    return _sums(per_token(function, outputs, tokens, settings), weights)


def _forward(
    function: TileFunction, outputs: list[Output], tokens: Any, settings: Any, weights: jax.Array
) -> tuple[Values, list[Output | None]]:
    values, gradient = with_gradient(function, outputs, tokens, settings, weights)
    return _sums(values, weights), [gradient, *[None] * (len(outputs) - 1)]


def _backward(function: TileFunction, gradients: Any, cotangents: Values) -> tuple[Any, ...]:
    scaled = jax.tree.map(lambda x: (x * cotangents["loss"]).astype(x.dtype), gradients)
    return scaled, None, None, None


summed.defvjp(_forward, _backward)


def _weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns x [..., k] times its weights. A weight of 0 gives 0, even if x is NaN there."""
    return jnp.where(weights[..., None] != 0, x * weights[..., None], 0)


def _sums(values: Values, weights: jax.Array) -> Values:
    return {name: _weighted(x, weights).sum() for name, x in values.items()}


@dataclasses.dataclass(frozen=True)
class _HeadSharding:
    """How the output layer's kernel is sharded over the mesh."""

    vocab_axis: int
    spec: PartitionSpec

    @staticmethod
    def of(output: Output) -> "_HeadSharding":
        names = ("vocab", "embed") if output.tied else ("embed", "vocab")
        return _HeadSharding(names.index("vocab"), axes.spec(output.kernel.shape, names))

    @property
    def embed_axis(self) -> int:
        return 1 - self.vocab_axis

    def shards(self, axis: int) -> tuple[str, ...]:
        shards = self.spec[axis] or ()
        return (shards,) if isinstance(shards, str) else shards

    def gather(self, kernel: jax.Array) -> jax.Array:
        """Returns the kernel at its full width, still split by vocabulary."""
        if not (shards := self.shards(self.embed_axis)):
            return kernel
        return jax.lax.all_gather(kernel, shards, axis=self.embed_axis, tiled=True)

    def reduce(self, d_kernel: jax.Array) -> jax.Array:
        """Returns the gradient summed over all tokens' devices, and split as the kernel is."""
        if shards := self.shards(self.embed_axis):
            d_kernel = jax.lax.psum_scatter(
                d_kernel, shards, scatter_dimension=self.embed_axis, tiled=True
            )
        others = [axis for axis in (*axes.ROWS, "context") if axis not in shards]
        return jax.lax.psum(d_kernel, axes.split(*others))


def _run(
    function: TileFunction,
    outputs: list[Output],
    tokens: Any,
    settings: Any,
    weights: Any,
    wanted: Any,
) -> tuple[Values, Output | None]:
    """Returns the values and, if there are weights, the gradient of the weighted loss."""
    layouts = list(map(_HeadSharding.of, outputs))
    on_device = functools.partial(_on_device, function, layouts)
    if not axes.is_our_mesh():
        return on_device(outputs, tokens, settings, weights, wanted)
    by_token = PartitionSpec(axes.split(*axes.ROWS), "context")
    specs = [
        dataclasses.replace(x, hidden=by_token, kernel=at.spec)
        for x, at in zip(outputs, layouts, strict=True)
    ]
    return jax.shard_map(
        on_device,
        in_specs=(specs, by_token, PartitionSpec(), by_token, by_token),
        out_specs=(by_token, None if weights is None else specs[0]),
        check_vma=False,
    )(outputs, tokens, settings, weights, wanted)


def _on_device(
    function: TileFunction,
    layouts: list[_HeadSharding],
    outputs: list[Output],
    tokens: Any,
    settings: Any,
    weights: Any,
    wanted: Any,
) -> tuple[Values, Output | None]:
    """Runs the loop over tiles on one device's tokens. It is the body of `_run`'s shard_map."""
    kernels = [at.gather(x.kernel) for x, at in zip(outputs, layouts, strict=True)]
    first, layout, kernel = outputs[0], layouts[0], kernels[0]
    vocabulary = ShardedVocabulary(
        layout.shards(layout.vocab_axis), kernel.shape[layout.vocab_axis]
    )
    rows, length = first.hidden.shape[:2]
    tiles, size = tiling(rows * length, len(outputs) * vocabulary.size, wanted is not None)

    def tile(x: jax.Array) -> jax.Array:
        x = x.reshape(-1, *x.shape[2:])
        x = jnp.pad(x, [(0, tiles * size - len(x))] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(tiles, size, *x.shape[1:])

    def untile(x: jax.Array) -> jax.Array:
        return x.reshape(-1, x.shape[-1])[: rows * length].reshape(rows, length, -1)

    def one_tile(d_kernel: Any, arrays: Any) -> tuple[Any, tuple[Values, Any]]:
        hiddens, tokens, weights = arrays
        heads = zip(hiddens, kernels, outputs, strict=True)
        logits = [dataclasses.replace(x, hidden=h, kernel=k).logits() for h, k, x in heads]
        if weights is None:
            no_gradient = Weighting(jnp.zeros(size), jnp.dtype(jnp.float32))
            return None, (function(vocabulary, logits, tokens, settings, no_gradient)[0], None)
        weighting = Weighting(weights, jnp.dtype(jnp.float32) if first.cap else kernel.dtype)
        values, d_logits = function(vocabulary, logits, tokens, settings, weighting)
        if first.cap:
            d_logits = _through_cap(d_logits, logits[0], first.cap).astype(kernel.dtype)
        left, right = (hiddens[0], d_logits) if layout.vocab_axis else (d_logits, hiddens[0])
        d_hidden = contract(d_logits, 1, kernel, layout.vocab_axis)
        return contract(left, 0, right, 0, add_to=d_kernel), (values, d_hidden)

    arrays = jax.tree.map(tile, ([x.hidden for x in outputs], tokens, weights))
    zeros = None if weights is None else jnp.zeros(kernel.shape, jnp.float32)
    if wanted is None:
        d_kernel, results = jax.lax.scan(one_tile, zeros, arrays)
    else:
        d_kernel, results = _scan_wanted(one_tile, zeros, arrays, tile(wanted))
    values, d_hidden = jax.tree.map(untile, results)
    if d_kernel is None:
        return values, None
    d_hidden = jax.lax.psum(d_hidden, vocabulary.shards).astype(first.hidden.dtype)
    d_kernel = layout.reduce(d_kernel).astype(kernel.dtype)
    return values, dataclasses.replace(first, hidden=d_hidden, kernel=d_kernel)


def _scan_wanted(
    one_tile: Callable[[Any, Any], tuple[Any, Any]], carry: Any, arrays: Any, wanted: jax.Array
) -> tuple[Any, Any]:
    """Like `jax.lax.scan` over arrays [tiles, size, ...], but computes only the wanted tokens.

    It moves those into the first tiles, and ends the loop after them. All other results are 0.
    """
    size, is_wanted = wanted.shape[1], wanted.ravel()
    order = jnp.argsort(~is_wanted, stable=True).reshape(wanted.shape)
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)

    def run(number: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, own = one_tile(state[0], jax.tree.map(lambda x: x[order[number]], flat))
        return carry, jax.tree.map(lambda all_, x: all_.at[number].set(x), state[1], own)

    def in_place(x: jax.Array) -> jax.Array:
        values = x.reshape(len(is_wanted), -1)[jnp.argsort(order.ravel())]
        return jnp.where(is_wanted[:, None], values, 0).reshape(x.shape)

    _, shapes = jax.eval_shape(one_tile, carry, jax.tree.map(lambda x: x[0], arrays))
    empty = jax.tree.map(lambda x: jnp.zeros((len(wanted), *x.shape), x.dtype), shapes)
    carry, results = jax.lax.fori_loop(0, -(-is_wanted.sum() // size), run, (carry, empty))
    return carry, jax.tree.map(in_place, results)


def _through_cap(d_logits: jax.Array, logits: jax.Array, cap: float) -> jax.Array:
    """Backpropagates a gradient through the soft cap. `logits` are the capped ones."""
    # A token of no weight must get 0, even if its logits are NaN.
    return jnp.where(d_logits == 0, 0, d_logits * (1 - jnp.square(logits / cap)))
