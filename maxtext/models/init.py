"""Makes the initial values of the weights that layers declare.

Flax's own initialisation differs between Linen and NNX, scanned and not. Ours is a function of
the seed, the path, the layer and the element, whatever the API, the stacking, the mesh or the
hardware. Each host makes just its own shards, in NumPy, so nothing has to be compiled.
"""

import functools
import math
import statistics
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext.models import hash_rng, params
from maxtext.models.weights import LAYER_AXIS, Tree, Weight

_QUANTILE_BITS = 16
_ELEMENTS_AT_A_TIME = 2**17  # The hash's temporaries then stay in the cache.


def initialize(weights: Tree, stacking: params.Stacking, seed: int, dtype: str, mesh: Mesh) -> Tree:
    """Returns a sharded array for each `Weight` of a model's tree, or of a part of it."""
    values = {}
    with ThreadPoolExecutor() as threads:
        for path, weight in params.flatten(weights).items():
            at, like = stacking.locate(path), weight.abstract(dtype, mesh)
            name, repeat = (at.scanned_path, at.repeat or 0) if at else (path, 0)
            key = hash_rng.fold_in(np.array([seed], np.uint32), zlib.crc32(name.encode()))
            shard = functools.partial(_shard, weight, like, key, repeat, threads)
            values[path] = jax.make_array_from_callback(like.shape, like.sharding, shard)
    return params.unflatten(values)


@functools.cache
def _quantiles(truncated: bool) -> np.ndarray:
    """Returns equally likely values of a normal, whole or cut at two deviations, of variance 1."""
    normal, count = statistics.NormalDist(), 2**_QUANTILE_BITS
    tail = normal.cdf(-2) if truncated else 0
    shares = tail + (1 - 2 * tail) * (np.arange(count) + 0.5) / count
    values = np.array(list(map(normal.inv_cdf, shares.tolist())))
    return values / values.std()


def _shard(
    weight: Weight, like: Any, key: np.ndarray, repeat: int, threads: ThreadPoolExecutor, index: Any
) -> np.ndarray:
    """Returns the part of a weight at `index`. A stacked weight takes `repeat` from its axis."""
    ranges = (np.arange(n)[at] for n, at in zip(like.shape, index, strict=True))
    grid = [x.astype(np.uint32) for x in np.ix_(*ranges)]
    shard = np.full([x.size for x in grid], weight.mean, like.dtype)
    if not weight.std:
        return shard
    layers = grid.pop(LAYER_AXIS) if weight.layers else repeat
    key = hash_rng.fold_in(key, layers)
    first, *others = (x * math.prod(weight.shape[axis + 1 :]) for axis, x in enumerate(grid))
    within_row = sum(others)
    values = (weight.mean + weight.std * _quantiles(weight.truncated)).astype(like.dtype)

    def fill(rows: slice) -> None:
        shard[rows] = values[hash_rng.bits(key, first[rows] + within_row) >> 32 - _QUANTILE_BITS]

    step = max(1, _ELEMENTS_AT_A_TIME // shard[0].size)
    list(threads.map(fill, (slice(row, row + step) for row in range(0, len(shard), step))))
    if weight.zero_layers:
        shard[:, np.isin(np.ravel(layers), weight.zero_layers)] = 0
    return shard
