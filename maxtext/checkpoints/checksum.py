"""A checksum of arrays. Orbax's files have none, so a flipped bit would load unseen."""

from typing import Any

import jax
import numpy as np

from maxtext.runtime import cluster


def checksum(tree: Any) -> int:
    """Returns the sum of every element's bits, modulo 2^32. Every process must call it.

    It is the same on any mesh, and for any stacking of layers.
    """
    total = 0
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            if shard.replica_id == 0:
                values = np.asarray(shard.data)
                total += int(values.view(f"u{values.itemsize}").sum(dtype=np.uint32))
    return int(cluster.gather(total % 2**32).sum(dtype=np.uint32))
