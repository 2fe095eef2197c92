"""The named values that the attention op hands to every backend, and those that it gets back.

Shapes: B batch, T queries, S keys, H query heads, K key-value heads, D head size,
Dv that of the values.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masking:
    """Which keys each query sees. A pytree: its arrays may be traced.

    Attributes:
      ends: int32 [B, S]. The query at position i sees key j exactly when j <= i < ends[j], and
        j < ends[j] <= S. See `masks` for builders.
      offset: the position of the first query, as a scalar or [B]. If None, the queries are the
        last T positions. Backends are always given int32 [B].
      is_causal: static. A promise that every query whose result is used sees exactly all keys up
        to itself. cuDNN then ignores `ends`; the other backends still use it to skip padding.
      depths: int32 [B, S], none negative; or None. With them, the query at position i sees key j
        only if depths[i] - depths[j] < window too. On chains, `masks.window` needs neither.
      window: static. At least 1 with `depths`, and 0 without.
    """

    # `Any`, because JAX also fills a pytree with partition specs, shapes and batch axes.
    ends: Any
    offset: Any = None
    is_causal: bool = dataclasses.field(default=False, metadata={"static": True})
    depths: Any = None
    window: int = dataclasses.field(default=0, metadata={"static": True})


class Tile(NamedTuple):
    """The sides of a TPU kernel's tile. Each is a multiple of 128, or 0 to have it chosen."""

    queries: int = 0
    keys: int = 0
    keys_in_a_matmul: int = 0  # An inner loop takes the tile's keys so many at a time.


class PassTiles(NamedTuple):
    """The tile of each of the TPU's kernels."""

    forward: Tile = Tile()
    d_keys: Tile = Tile()  # Makes d_k and d_v.
    d_queries: Tile = Tile()


TUNED_TILES = PassTiles()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """The settings that are compiled into the kernels. Hashable, and static under `jit`.

    Attributes:
      scale: what q k^T is multiplied by before the softmax. It cannot be traced.
      tpu_tiles: the largest tiles that the `tpu` backend may take. The others do not read it.
      soft_cap: if not 0, each scaled score s becomes soft_cap * tanh(s / soft_cap).
    """

    scale: float
    tpu_tiles: PassTiles = TUNED_TILES
    soft_cap: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", float(self.scale))  # An array would not be hashable.
        object.__setattr__(self, "soft_cap", float(self.soft_cap))
        if not 0 <= self.soft_cap < math.inf:
            raise ValueError(f"soft_cap must be positive and finite, or 0, not {self.soft_cap}")


class Results(NamedTuple):
    """What a forward pass returns, or the cotangents of that.

    Attributes:
      out: [B, T, H, Dv], in q's dtype.
      logsumexp: float32 [B, H, T], of the scores that each query sees. The kernels put heads
        before tokens; `dispatch.attend` transposes it for the caller.
    """

    out: jax.Array
    logsumexp: jax.Array


class Gradients(NamedTuple):
    """What a backward pass returns: arrays with the shapes and dtype of q, k and v."""

    d_q: jax.Array
    d_k: jax.Array
    d_v: jax.Array
