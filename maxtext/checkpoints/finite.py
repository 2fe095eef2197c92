"""Checks loaded weights for NaN and infinity, which would otherwise go unnoticed."""

from typing import Any

import jax
import jax.numpy as jnp

from maxtext.errors import UserError
from maxtext.models import params


def require_finite(tree: Any, source: str) -> None:
    """Raises UserError, which names the array, if any is not finite. Every process must call it."""
    for path, is_finite in jax.device_get(_are_finite(params.leaves_by_path(tree))).items():
        if not is_finite:
            raise not_finite(source, path)


@jax.jit
def _are_finite(leaves: params.Leaves) -> params.Leaves:
    return {path: jnp.isfinite(x).all() for path, x in leaves.items()}


def not_finite(source: str, name: str) -> UserError:
    """Returns the error for a tensor of these stored weights."""
    return UserError(
        f"{source}: {name} holds NaN or infinite values. The files are damaged, or the run that "
        "wrote them diverged; use another copy, or an earlier checkpoint"
    )
