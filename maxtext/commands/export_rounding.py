"""Measures how much of a model's training is lost when its weights are rounded to a dtype.

A short fine-tune moves most weights by less than the gap between two bfloat16 values, so rounding
takes them back to where they started. What counts is therefore the size of the rounding error
against that of the update: the change since the start of the run.
"""

import dataclasses
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

Tensors = Iterable[tuple[str, np.ndarray]]  # Names and float32 values.
Samples = Mapping[str, np.ndarray]  # Some elements of each tensor, by name.

_SAMPLE_SIZE = 2**16
_NEGLIGIBLE = 2**-25  # What float16 loses of the bfloat16 values that are nearest to 0.


@dataclasses.dataclass(frozen=True)
class Rounding:
    """What rounding to a dtype does to a model.

    Attributes:
      removed: the norm of a tensor's error over that of its update, at most 1. This is the mean
        over the updated tensors, weighted by their sizes. None if no update is known.
      changes_others: it changes a tensor that has no known update. Such a tensor may hold the
        training of an earlier run.
      overflows: it makes a weight infinite.
    """

    removed: float | None
    changes_others: bool
    overflows: bool

    @property
    def is_exact(self) -> bool:
        """Whether nothing is lost."""
        return not (self.removed or self.changes_others or self.overflows)


def samples(tensors: Tensors) -> Samples:
    """Returns evenly spaced elements of each tensor, which spare holding a second model."""
    return {name: _sample(x) for name, x in tensors}


def measure(tensors: Tensors, before: Samples, dtype: str) -> Rounding:
    """Returns what rounding to a dtype would do. `before` is empty if the start is not known."""
    shares, sizes, changes_others, overflows = [], [], False, False
    for name, x in tensors:
        overflows |= not np.isfinite(_rounded(np.abs(x).max(), dtype))
        after = _sample(x)
        if before and (update := _norm(after - before[name])):
            shares.append(min(1, _norm(_rounded(after, dtype) - after) / update))
            sizes.append(x.size)
        elif not changes_others:
            changes_others = bool(np.abs(_rounded(x, dtype) - x).max() > _NEGLIGIBLE)
    removed = float(np.average(shares, weights=sizes)) if shares else None
    return Rounding(removed, changes_others, overflows)


def _sample(x: np.ndarray) -> np.ndarray:
    stride = (x.size // _SAMPLE_SIZE) | 1  # An even one would keep to a few of the columns.
    return x.flat[::stride]


def _rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(jnp.dtype(dtype)).astype(np.float32)


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.astype(np.float64)))
