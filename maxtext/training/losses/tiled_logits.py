"""Functions of the logits, on tiles of tokens: the logits never exist whole.

They run under shard_map. A head is gathered once, and stays split over `tensor` by vocabulary;
inside the loop only a few numbers for each token cross devices. (With a plain scan, XLA gathers the
head and reduces its gradient on every tile.) The gradient is made while each tile's logits are at
hand, so no product is computed twice.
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

TILE_LOGITS = 2**26  # The most that one device holds at a time, of all models together: 256 MB.
_TOKENS = PartitionSpec(axes.ROWS, "context")

Values = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class ShardedVocabulary:
    """Works across the whole of it, on [N, this device's part]."""

    shards: tuple[str, ...]
    size: int  # Of the part.

    @property
    def total(self) -> int:
        return self.size * axes.size(*self.shards)

    def sum(self, x: jax.Array) -> jax.Array:
        return jax.lax.psum(x.sum(1, keepdims=True), self.shards)

    def max(self, x: jax.Array) -> jax.Array:
        return jax.lax.pmax(x.max(1, keepdims=True), self.shards)

    def logsumexp(self, x: jax.Array) -> jax.Array:
        greatest = self.max(x)
        return greatest + jnp.log(self.sum(jnp.exp(x - greatest)))

    def ids(self) -> jax.Array:
        return self._first() + jnp.arange(self.size)

    def take(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.lax.psum(self._at(x, ids).get(mode="fill", fill_value=0), self.shards)

    def put(self, x: jax.Array, ids: jax.Array, values: jax.typing.ArrayLike) -> jax.Array:
        return self._at(x, ids).set(values, mode="drop")

    def top(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        values, places = jax.lax.top_k(x, min(count, self.size))
        if not self.shards:
            return values, places
        own = values, places + self._first()
        values, ids = jax.lax.all_gather(own, self.shards, axis=1, tiled=True)
        values, places = jax.lax.top_k(values, count)
        return values, jnp.take_along_axis(ids, places, 1)

    def _first(self) -> Any:
        return jax.lax.axis_index(self.shards) * self.size if self.shards else 0

    def _at(self, x: jax.Array, ids: jax.Array) -> Any:
        places = ids - self._first()  # A negative one would count from the end.
        return x.at[jnp.arange(len(x))[:, None], jnp.where(places < 0, self.size, places)]


# (vocabulary, each model's logits, the tile of `tokens`, `settings`) -> values for each token, and
# the gradient of values["loss"] by the first model's logits. All are [N, something].
TileFunction = Callable[[ShardedVocabulary, list[jax.Array], Any, Any], tuple[Values, Any]]


def per_token(
    function: TileFunction, outputs: Sequence[Output], tokens: Any, settings: Any = None
) -> Values:
    """`tokens` is a tree of [B, T, ...], and each value is [B, T, something]. No gradient."""
    return _run(function, jax.lax.stop_gradient(list(outputs)), tokens, settings, None)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def summed(
    function: TileFunction, outputs: list[Output], tokens: Any, settings: Any, weights: jax.Array
) -> Values:
    """The weighted sum of each value. Only "loss" has a gradient, for the first model alone."""
    return _sums(per_token(function, outputs, tokens, settings), weights)


def _forward(
    function: TileFunction, outputs: list[Output], tokens: Any, settings: Any, weights: jax.Array
) -> tuple[Values, list[Output | None]]:
    values, gradient = _run(function, outputs, tokens, settings, weights)
    return _sums(values, weights), [gradient, *[None] * (len(outputs) - 1)]


def _backward(function: TileFunction, gradients: Any, cotangents: Values) -> tuple[Any, ...]:
    scaled = jax.tree.map(lambda x: (x * cotangents["loss"]).astype(x.dtype), gradients)
    return scaled, None, None, None


summed.defvjp(_forward, _backward)


def _weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Whatever is computed on padding, even a NaN, counts for nothing."""
    return jnp.where(weights[..., None] > 0, x * weights[..., None], 0)


def _sums(values: Values, weights: jax.Array) -> Values:
    return {name: _weighted(x, weights).sum() for name, x in values.items()}


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How a head lies on the mesh."""

    vocab_axis: int
    spec: PartitionSpec

    @staticmethod
    def of(output: Output) -> "_Layout":
        names = ("vocab", "embed") if output.tied else ("embed", "vocab")
        return _Layout(names.index("vocab"), axes.spec(output.kernel.shape, names))

    @property
    def embed_axis(self) -> int:
        return 1 - self.vocab_axis

    def shards(self, axis: int) -> tuple[str, ...]:
        shards = self.spec[axis] or ()
        return (shards,) if isinstance(shards, str) else shards

    def gather(self, kernel: jax.Array) -> jax.Array:
        if not (shards := self.shards(self.embed_axis)):
            return kernel
        return jax.lax.all_gather(kernel, shards, axis=self.embed_axis, tiled=True)

    def reduce(self, d_kernel: jax.Array) -> jax.Array:
        if shards := self.shards(self.embed_axis):
            d_kernel = jax.lax.psum_scatter(
                d_kernel, shards, scatter_dimension=self.embed_axis, tiled=True
            )
        others = [axis for axis in (*axes.ROWS, "context") if axis not in shards]
        return jax.lax.psum(d_kernel, axes.split(*others))


def _run(
    function: TileFunction, outputs: list[Output], tokens: Any, settings: Any, weights: Any
) -> tuple[Values, Output | None]:
    """With the gradient of the weighted loss, if there are weights."""
    layouts = list(map(_Layout.of, outputs))
    specs = [Output(_TOKENS, at.spec, x.tied) for x, at in zip(outputs, layouts, strict=True)]
    return jax.shard_map(
        functools.partial(_on_device, function, layouts),
        in_specs=(specs, _TOKENS, PartitionSpec(), _TOKENS),
        out_specs=(_TOKENS, None if weights is None else specs[0]),
        check_vma=False,
    )(outputs, tokens, settings, weights)


def _on_device(
    function: TileFunction,
    layouts: list[_Layout],
    outputs: list[Output],
    tokens: Any,
    settings: Any,
    weights: Any,
) -> tuple[Values, Output | None]:
    kernels = [at.gather(x.kernel) for x, at in zip(outputs, layouts, strict=True)]
    first, layout, kernel = outputs[0], layouts[0], kernels[0]
    vocabulary = ShardedVocabulary(
        layout.shards(layout.vocab_axis), kernel.shape[layout.vocab_axis]
    )
    rows, length = first.hidden.shape[:2]
    tiles = -(-rows * length // max(1, TILE_LOGITS // (len(outputs) * vocabulary.size)))

    def tile(x: jax.Array) -> jax.Array:
        x = x.reshape(-1, *x.shape[2:])
        x = jnp.pad(x, [(0, -len(x) % tiles)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(tiles, -1, *x.shape[1:])

    def untile(x: jax.Array) -> jax.Array:
        return x.reshape(-1, x.shape[-1])[: rows * length].reshape(rows, length, -1)

    def one_tile(d_kernel: Any, arrays: Any) -> tuple[Any, tuple[Values, Any]]:
        hiddens, tokens, weights = arrays
        heads = zip(hiddens, kernels, layouts, strict=True)
        logits = [contract(hidden, 1, kernel, at.embed_axis) for hidden, kernel, at in heads]
        values, d_logits = function(vocabulary, logits, tokens, settings)
        if weights is None:
            return None, (values, None)
        d_logits = _weighted(d_logits, weights).astype(kernel.dtype)
        left, right = (hiddens[0], d_logits) if layout.vocab_axis else (d_logits, hiddens[0])
        d_hidden = contract(d_logits, 1, kernel, layout.vocab_axis)
        return contract(left, 0, right, 0, add_to=d_kernel), (values, d_hidden)

    arrays = jax.tree.map(tile, ([x.hidden for x in outputs], tokens, weights))
    zeros = None if weights is None else jnp.zeros(kernel.shape, jnp.float32)
    d_kernel, results = jax.lax.scan(one_tile, zeros, arrays)
    values, d_hidden = jax.tree.map(untile, results)
    if d_kernel is None:
        return values, None
    d_hidden = jax.lax.psum(d_hidden, vocabulary.shards).astype(first.hidden.dtype)
    return values, Output(d_hidden, layout.reduce(d_kernel).astype(kernel.dtype), first.tied)
