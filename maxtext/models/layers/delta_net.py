"""The gated delta net: a mixer that keeps a state of fixed size in place of keys and values.

A token's state, and what its convolution sees, come from its ancestors alone. So packed documents
stay apart, and a tree gives what its paths give. `maxtext_kernels/delta` has the rule itself.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from maxtext.errors import refuse
from maxtext.models.architecture import uneven_value_heads
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context, LayerOptions, MixerConfig, RowLosses
from maxtext.models.layers.dense import Dense, apply_each
from maxtext.models.layers.mlp import ACTIVATIONS
from maxtext.models.layers.norm import Norm, NormConfig
from maxtext.models.layers.paging import CacheSize, Forks
from maxtext.models.layers.state_cache import StateCache
from maxtext.models.remat import CONTEXT
from maxtext.models.weights import Role, Weight
from maxtext.parallel import axes, recurrence
from maxtext_kernels import delta

_LENGTH_EPSILON = 1e-6  # Added to the squared length of a query or key.
_DESCRIPTIONS = {"cpu": "cpu (C++ kernel)", "xla": "xla (portable, in chunks)"}


@dataclasses.dataclass(frozen=True)
class DeltaNetConfig(MixerConfig):
    """A gated delta net.

    Attributes:
      key_heads: of the queries and keys. They divide the value heads.
      value_heads: each has a state, [key_size, value_size].
      key_size: of a query or key.
      value_size: of a value.
      taps: how many tokens of its path a token's convolution sees, itself included.
      norm: of each head's output.
      activation: after the convolution.
      normalizes_qk: queries and keys are given a length of 1.
      split_projections: four matrices make its inputs, each for all heads, as in Qwen3.5's files.
        Otherwise two do, in which each key head has its own run of outputs.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    norm: NormConfig
    activation: str = "silu"
    normalizes_qk: bool = True
    split_projections: bool = False

    @property
    def convolved(self) -> tuple[tuple[int, int], ...]:
        """The heads and their size, of the queries, the keys and the values."""
        keys = self.key_heads, self.key_size
        return keys, keys, (self.value_heads, self.value_size)

    @property
    def channels(self) -> int:
        """The width of those three together."""
        return sum(map(math.prod, self.convolved))

    @property
    def value_width(self) -> int:
        """The width of all values, and of the gate on the output."""
        return self.value_heads * self.value_size

    def build(self, width: int, options: LayerOptions) -> "DeltaNet":
        return DeltaNet(self, width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        """As MaxText counts: a token passes over each state four times."""
        projections = width * (self.channels + 2 * self.value_width + 2 * self.value_heads)
        return projections + self.taps * self.channels + 4 * self.key_size * self.value_width

    def cache_shapes(
        self, width: int, options: LayerOptions, size: CacheSize, dtype: str
    ) -> StateCache:
        state = self.value_heads, self.key_size, self.value_size
        return StateCache.shapes(size, state, [(self.taps - 1, *x) for x in self.convolved], dtype)

    def fork(self, cache: StateCache, forks: Forks) -> StateCache:
        return cache.fork(forks)

    def prepare(self, context: Context) -> Context:
        """Finds each token's parent."""
        if context.place is not None:
            return context
        forest = delta.Forest.of_mask(axes.constrain(context.mask, "batch", None))
        return dataclasses.replace(context, prepared=forest)

    def kernel_remark(self, options: LayerOptions) -> str:
        return f"delta nets: {_DESCRIPTIONS[delta.choose(options.attention_backend)]}"

    def check_mesh(self) -> None:
        refuse(uneven_value_heads(self.value_heads, axes.size(*recurrence.HEAD_AXES)))


class _Projections(NamedTuple):
    """What a delta net makes of its input.

    Attributes:
      convolved: the queries, keys and values before the convolution, each [B, T, heads, size].
      gates: [B, T, H, Dv], of the output.
      log_decays: float32 [B, T, H].
      rates: float32 [B, T, H].
    """

    convolved: Sequence[jax.Array]
    gates: jax.Array
    log_decays: jax.Array
    rates: jax.Array


class DeltaNet(nnx.Module):
    """Projects x, convolves it, runs the delta rule, gates the result and projects it back."""

    def __init__(self, config: DeltaNetConfig, width: int, options: LayerOptions) -> None:
        self.config, self.backend = config, options.attention_backend
        heads, values = config.value_heads, config.value_width
        widths = {"qkvz": config.channels + values, "ba": 2 * heads}
        if config.split_projections:
            widths = {"qkv": config.channels, "z": values, "b": heads, "a": heads}
        self.names = tuple(f"in_proj_{name}" for name in widths)
        for name, outputs in zip(self.names, widths.values(), strict=True):
            setattr(self, name, Dense({"embed": width}, {"mlp": outputs}, options, truncated=True))
        shape, std = (config.taps, 1, config.channels), config.taps**-0.5
        filters = Weight(shape, (None,) * 3, Role.FILTER, std=std, truncated=True)
        self.conv1d = nnx.Dict(kernel=nnx.Param(filters))
        of_head = Weight((heads,), (None,), Role.BIAS, keeps_float32=True)
        # These are the mean and the deviation of the logarithm of a uniform draw from 0 to 16.
        a_log = dataclasses.replace(of_head, mean=math.log(16) - 1, std=1.0, truncated=True)
        self.A_log = nnx.Param(a_log)
        self.dt_bias = nnx.Param(dataclasses.replace(of_head, mean=1.0))
        self.norm = nnx.Dict(rms_norm=Norm(config.value_size, config.norm))
        self.out_proj = Dense({"mlp": values}, {"embed": width}, options, truncated=True)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        own, backend = self._project(x), delta.choose(self.backend)

        def run(tokens: tuple, filters: Sequence[jax.Array], forest: delta.Forest) -> jax.Array:
            inputs, log_decays, rates = tokens
            convolved = [
                _convolve(y, weights, forest, backend)
                for y, weights in zip(inputs, filters, strict=True)
            ]
            tokens = self._tokens(convolved, log_decays, rates)
            return delta.delta_rule(tokens, forest, backend).astype(x.dtype)

        tokens = self._for_every_shard(own.convolved), own.log_decays, own.rates
        y = recurrence.on_own_heads(
            run, tokens, self._for_every_shard(self._filters()), context.prepared
        )
        y = checkpoint_name(y, CONTEXT)
        return checkpoint_name(self._output(y, own.gates), "out_proj"), {}

    def decode(
        self, x: jax.Array, context: Context, cache: StateCache, layer: jax.Array
    ) -> tuple[jax.Array, StateCache]:
        """Moves the state of each token's row on by that token."""
        assert context.place is not None
        own = jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), self._project(x))
        convolved, cache = cache.convolve(layer, own.convolved, self._filters(), context.place)
        tokens = self._tokens(convolved, own.log_decays, own.rates)
        y, cache = cache.advance(layer, tokens, context.place, delta.choose(self.backend))
        return self._output(y.astype(x.dtype), own.gates).reshape(x.shape), cache

    def _project(self, x: jax.Array) -> _Projections:
        config = self.config
        ys = apply_each([getattr(self, name) for name in self.names], x)
        ys = [axes.constrain(y, "batch", "length", "heads") for y in ys]
        ys = [checkpoint_name(y, "qkv_proj") for y in ys]
        gate = config.value_heads, config.value_size
        if config.split_projections:
            convolved, (gates,) = _split(ys[0], config.convolved), _split(ys[1], [gate])
            b, a = ys[2:]
        else:
            *convolved, gates = _split(ys[0], [*config.convolved, gate], config.key_heads)
            b, a = (y[..., 0] for y in _split(ys[1], [(gate[0], 1)] * 2, config.key_heads))
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        log_decays = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        return _Projections(convolved, gates, log_decays, jax.nn.sigmoid(b))

    def _filters(self) -> list[jax.Array]:
        """Returns those of the queries, the keys and the values: float32 [taps, heads, size]."""
        return _split(self.conv1d["kernel"][...][:, 0].astype(jnp.float32), self.config.convolved)

    def _for_every_shard(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """With fewer key heads than shards, gives each shard a copy of the one that it needs."""
        heads = self.config.key_heads
        copies = math.lcm(heads, axes.size(*recurrence.HEAD_AXES)) // heads
        queries, keys, values = arrays
        return [jnp.repeat(queries, copies, axis=-2), jnp.repeat(keys, copies, axis=-2), values]

    def _tokens(
        self, convolved: Sequence[jax.Array], log_decays: jax.Array, rates: jax.Array
    ) -> delta.Tokens:
        queries, keys, values = map(ACTIVATIONS[self.config.activation], convolved)
        if self.config.normalizes_qk:
            queries, keys = _unit_length(queries), _unit_length(keys)
        return delta.Tokens(queries * self.config.key_size**-0.5, keys, values, log_decays, rates)

    def _output(self, y: jax.Array, gates: jax.Array) -> jax.Array:
        gated = self.norm["rms_norm"](y) * jax.nn.silu(gates.astype(jnp.float32))
        return self.out_proj(gated.astype(y.dtype).reshape(*y.shape[:-2], -1))


def _split(y: jax.Array, parts: Sequence[tuple[int, int]], runs: int = 1) -> list[jax.Array]:
    """Returns the parts of y's last axis, each as [..., heads, size].

    That axis is so many runs, each with its share of the heads of every part.
    """
    cuts = np.cumsum([heads * size // runs for heads, size in parts[:-1]], dtype=int)
    pieces = jnp.split(y.reshape(*y.shape[:-1], runs, -1), cuts, axis=-1)
    return [x.reshape(*y.shape[:-1], *part) for x, part in zip(pieces, parts, strict=True)]


def _convolve(x: jax.Array, filters: jax.Array, forest: delta.Forest, backend: str) -> jax.Array:
    channels = x.reshape(*x.shape[:2], -1).astype(jnp.float32)
    y = delta.convolve(channels, filters.reshape(len(filters), -1), forest, backend)
    return y.reshape(x.shape)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _LENGTH_EPSILON)
