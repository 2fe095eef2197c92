"""Measures how much of a model's training is lost when its weights are rounded to a dtype.

A short fine-tune moves most weights by less than the gap between two bfloat16 values, so rounding
takes them back to where they started. The rounding error is therefore measured against the update:
the change since the start of the run.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np

Tensors = Iterable[tuple[str, np.ndarray]]  # Names and float32 values.
Samples = Mapping[str, np.ndarray]  # Some elements of each tensor, by name.
Rounder = Callable[[np.ndarray], np.ndarray]  # From float32 rows to what a dtype keeps of them.

_BLOCK = 32  # So many neighbours share a scale in q8_0, so they are sampled together.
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
    """Returns evenly spaced elements of each tensor, so that no second model is held in memory."""
    return {name: _sample(x) for name, x in tensors}


def measure(tensors: Tensors, before: Samples, rounded: Rounder) -> Rounding:
    """Returns what a rounding would do. `before` is empty if the start is not known."""
    shares, sizes, changes_others, overflows = [], [], False, False
    for name, x in tensors:
        overflows |= not np.isfinite(rounded(np.full((1, _block(x)), np.abs(x).max()))).all()
        after = _sample(x)
        if before and (update := after - before[name]).any():
            shares.append(_shares((rounded(after) - after).ravel(), update.ravel()))
            sizes.append(x.size)
        elif not changes_others:
            changes_others = bool(np.abs(rounded(x) - x).max() > _NEGLIGIBLE)
    removed, error = np.average(shares, 0, sizes) if shares else (0, 0)
    return Rounding(float(removed), float(error), changes_others, overflows)


def _shares(error: np.ndarray, update: np.ndarray) -> np.ndarray:
    """Returns one tensor's `Rounding.removed` and `Rounding.error`."""
    error, update = np.nan_to_num(error).astype(np.float64), update.astype(np.float64)
    square = update @ update
    return np.clip([-(error @ update) / square, np.sqrt(error @ error / square)], 0, 1)


def _sample(x: np.ndarray) -> np.ndarray:
    stride = (x.size // _SAMPLE_SIZE) | 1  # An even one would keep to a few of the columns.
    return x.reshape(-1, _block(x))[::stride].copy()


def _block(x: np.ndarray) -> int:
    return 1 if x.shape[-1] % _BLOCK else _BLOCK


def to_dtype(dtype: str) -> Rounder:
    """Returns the rounding to a type of floats."""

    def rounded(x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return x.astype(jnp.dtype(dtype)).astype(np.float32)

    return rounded
