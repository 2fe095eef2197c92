"""Weights are declared by layers and made here, outside Flax.

Flax's own initialisation differs between Linen and NNX, scanned and not. Ours is a function of
the seed, the path, the layer and the element, whatever the API, the stacking, the mesh or the
hardware. Each host makes just its own shards, in NumPy, so nothing has to be compiled.
"""

import dataclasses
import functools
import math
import re
import statistics
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding

from maxtext.models import hash_rng
from maxtext.parallel import axes

LAYER_AXIS = 1  # Of stacked weights, as in MaxText's checkpoints.
_QUANTILE_BITS = 16
_ELEMENTS_AT_A_TIME = 2**17  # The hash's temporaries then stay in the cache.

Tree = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Weight:
    """Stands in an `nnx.Param` until real values are merged in."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    mean: float = 0.0
    std: float = 0.0
    truncated: bool = False
    layers: int = 0  # Stacked at LAYER_AXIS if not 0.

    def stacked(self, layers: int) -> "Weight":
        return dataclasses.replace(self, layers=layers)

    def abstract(self, dtype: str, mesh: Mesh) -> jax.ShapeDtypeStruct:
        shape, names = list(self.shape), list(self.axes)
        if self.layers:
            shape.insert(LAYER_AXIS, self.layers)
            names.insert(LAYER_AXIS, None)
        sharding = NamedSharding(mesh, axes.spec(shape, names))
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)


def without_layer_axis(values: tuple) -> tuple:
    """Of a stacked weight's shape, index or spec."""
    return values[:LAYER_AXIS] + values[LAYER_AXIS + 1 :]


def of_layer(decoder: Tree, index: int) -> Tree:
    """One block's parameters, however they are stacked."""
    if "layers" not in decoder:
        return decoder[f"layers_{index}"]
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, LAYER_AXIS, False), decoder["layers"]
    )


def initialize(weights: Tree, seed: int, dtype: str, mesh: Mesh) -> Tree:
    values = {}
    with ThreadPoolExecutor() as threads:
        for path, weight in traverse_util.flatten_dict(weights, sep="/").items():
            like = weight.abstract(dtype, mesh)
            shard = functools.partial(_shard, weight, like, seed, path, threads)
            values[path] = jax.make_array_from_callback(like.shape, like.sharding, shard)
    return traverse_util.unflatten_dict(values, sep="/")


@functools.cache
def _quantiles(truncated: bool) -> np.ndarray:
    """Equally likely values of a normal, whole or cut at two deviations, scaled to variance 1."""
    normal, count = statistics.NormalDist(), 2**_QUANTILE_BITS
    tail = normal.cdf(-2) if truncated else 0
    shares = tail + (1 - 2 * tail) * (np.arange(count) + 0.5) / count
    values = np.array(list(map(normal.inv_cdf, shares.tolist())))
    return values / values.std()


def _shard(
    weight: Weight, like: Any, seed: int, path: str, threads: ThreadPoolExecutor, index: Any
) -> np.ndarray:
    ranges = (np.arange(n)[at] for n, at in zip(like.shape, index, strict=True))
    grid = [x.astype(np.uint32) for x in np.ix_(*ranges)]
    shard = np.full([x.size for x in grid], weight.mean, like.dtype)
    if not weight.std:
        return shard
    named = re.search(r"/layers_(\d+)/", path)
    layer = grid.pop(LAYER_AXIS) if weight.layers else int(named[1]) if named else 0
    stacked_path = path.replace(named[0], "/layers/") if named else path
    key = hash_rng.fold_in(np.array([seed], np.uint32), zlib.crc32(stacked_path.encode()), layer)
    first, *others = (x * math.prod(weight.shape[axis + 1 :]) for axis, x in enumerate(grid))
    within_row = sum(others)
    values = (weight.mean + weight.std * _quantiles(weight.truncated)).astype(like.dtype)

    def fill(rows: slice) -> None:
        shard[rows] = values[hash_rng.bits(key, first[rows] + within_row) >> 32 - _QUANTILE_BITS]

    step = max(1, _ELEMENTS_AT_A_TIME // shard[0].size)
    list(threads.map(fill, (slice(row, row + step) for row in range(0, len(shard), step))))
    return shard
