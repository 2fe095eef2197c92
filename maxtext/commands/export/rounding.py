"""Measures how much of a model's training is lost when its weights are rounded to a dtype.

A short fine-tune moves most weights by less than the gap between two bfloat16 values, so rounding
takes them back to where they started. The rounding error is therefore measured against the update:
the change since the start of the run.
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

    The first two are means over the tensors with a known update, weighted by their sizes. They are
    0 if there is no such tensor.

    Attributes:
      removed: the share of the update that is taken back: the part of the error that points
        against the update, over the update's norm.
      error: the norm of the whole error over that of the update, at most 1.
      changes_others: it changes a tensor that has no known update. Such a tensor may hold the
        training of an earlier run.
      overflows: it makes a weight infinite.
    """

    removed: float
    error: float
    changes_others: bool
    overflows: bool

    @property
    def is_exact(self) -> bool:
        """Whether nothing is lost."""
        return not (self.error or self.changes_others or self.overflows)


def samples(tensors: Tensors) -> Samples:
    """Returns evenly spaced elements of each tensor, which spare holding a second model."""
    return {name: _sample(x) for name, x in tensors}


def measure(tensors: Tensors, before: Samples, dtype: str) -> Rounding:
    """Returns what rounding to a dtype would do. `before` is empty if the start is not known."""
    shares, sizes, changes_others, overflows = [], [], False, False
    for name, x in tensors:
        overflows |= not np.isfinite(_rounded(np.abs(x).max(), dtype))
        after = _sample(x)
        if before and (update := after - before[name]).any():
            shares.append(_shares(_rounded(after, dtype) - after, update))
            sizes.append(x.size)
        elif not changes_others:
            changes_others = bool(np.abs(_rounded(x, dtype) - x).max() > _NEGLIGIBLE)
    removed, error = np.average(shares, 0, sizes) if shares else (0, 0)
    return Rounding(float(removed), float(error), changes_others, overflows)


def _shares(error: np.ndarray, update: np.ndarray) -> np.ndarray:
    """Returns one tensor's `Rounding.removed` and `Rounding.error`."""
    error, update = np.nan_to_num(error).astype(np.float64), update.astype(np.float64)
    square = update @ update
    return np.clip([-(error @ update) / square, np.sqrt(error @ error / square)], 0, 1)


def _sample(x: np.ndarray) -> np.ndarray:
    stride = (x.size // _SAMPLE_SIZE) | 1  # An even one would keep to a few of the columns.
    return x.flat[::stride]


def _rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(jnp.dtype(dtype)).astype(np.float32)
