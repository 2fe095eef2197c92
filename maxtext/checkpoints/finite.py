"""Finds weights that are NaN or infinite, which would otherwise pass through a command unseen."""

from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.models import params
from maxtext.runtime import cluster


def require_finite(tree: Any, source: str) -> None:
    """Raises UserError, which names the array, if any is not finite. Every process must call it."""
    leaves = params.leaves_by_path(tree)
    is_finite = [
        all(np.isfinite(shard.data).all() for shard in x.addressable_shards if not shard.replica_id)
        for x in leaves.values()
    ]
    for path, fine in zip(leaves, cluster.gather(*is_finite).all(0), strict=True):
        if not fine:
            raise not_finite(source, path)


def not_finite(source: str, name: str) -> UserError:
    """Returns the error for a tensor of these stored weights."""
    return UserError(
        f"{source}: {name} holds NaN or infinite values. The files are damaged, or the run that "
        "wrote them diverged; use another copy, or an earlier checkpoint"
    )
