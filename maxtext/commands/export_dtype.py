"""Chooses the dtype of an export, so that rounding does not undo the training.

A short fine-tune moves most weights by less than the gap between two bfloat16 values, so rounding
takes them back to where they started. What counts is therefore the size of the rounding error
against that of the update: the change since the start of the run.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np

Tensors = Iterable[tuple[str, np.ndarray]]  # Names and float32 values.

HALVES = "bfloat16", "float16"
# Unasked, an export may lose this share of the update.
_TOLERANCE = 0.05
_SAMPLE_SIZE = 2**16
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    """The weights before training.

    Attributes:
      samples: the `sample` of each tensor, by name. Empty if they are not known.
      unknown_because: why they are not, as a clause.
    """

    samples: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    unknown_because: str = ""


@dataclasses.dataclass(frozen=True)
class Rounding:
    """What rounding to a dtype does to a model.

    Attributes:
      is_exact: it changes nothing.
      removed: the norm of a tensor's error over that of its update, at most 1. This is the mean
        over the updated tensors, weighted by their sizes. None if no update is known.
      spares_the_rest: it overflows nowhere, and changes no tensor without a known update. Such a
        tensor may hold an earlier run's training.
    """

    is_exact: bool
    removed: float | None
    spares_the_rest: bool

    @property
    def keeps_the_update(self) -> bool:
        """Whether no more than the tolerance is lost."""
        return self.spares_the_rest and (self.removed or 0) <= _TOLERANCE


def sample(x: np.ndarray) -> np.ndarray:
    """Returns evenly spaced elements of a tensor. They spare holding a second model in memory."""
    return x.flat[:: x.size // _SAMPLE_SIZE | 1]


def measure(tensors: Tensors, start: Start, dtype: str) -> Rounding:
    """Returns what rounding the tensors to a dtype would do."""
    is_exact, spares_the_rest, shares, sizes = True, True, [], []
    for name, x in tensors:
        after = sample(x)
        error = _norm(_rounded(after, dtype) - after)
        update = _norm(after - start.samples[name]) if start.samples else 0
        is_kept = not error and np.array_equal(_rounded(x, dtype), x)
        is_exact &= is_kept
        if update:
            shares.append(min(1, error / update))
            sizes.append(x.size)
            spares_the_rest &= bool(np.isfinite(_rounded(np.abs(x).max(), dtype)))
        else:
            spares_the_rest &= is_kept
    removed = float(np.average(shares, weights=sizes)) if shares else None
    return Rounding(is_exact, removed, spares_the_rest)


def choose(tensors: Callable[[], Tensors], start: Start, usual: str) -> str:
    """Returns the narrowest dtype that keeps the update, and says why. `usual` is tried first."""
    first = measure(tensors(), start, usual)
    if first.keeps_the_update:
        log.info("Exporting in %s, which %s", usual, _kept(first))
        return usual
    (other,) = set(HALVES) - {usual}
    second = measure(tensors(), start, other)
    dtype, kept = (other, _kept(second)) if second.keeps_the_update else ("float32", "keeps all")
    if first.removed is not None and first.removed > _TOLERANCE:
        harm = f"would remove {_percent(first.removed)} of the update"
    else:
        harm = f"would change weights whose update cannot be measured{_cause(start)}"
    log.info(
        f"Exporting in {dtype}, which {kept}: rounding to {usual} {harm}. Run the model in "
        f"{dtype if dtype == 'float32' else f'{dtype} or float32'} too, or it is rounded when it "
        f"is loaded. export_dtype={usual} overrides this choice"
    )
    return dtype


def warn_of_loss(tensors: Tensors, start: Start, dtype: str) -> None:
    """Says how much of the update an export_dtype that the user chose removes, if any."""
    if (rounding := measure(tensors, start, dtype)).is_exact:
        return
    if rounding.removed is None:
        harm = (
            "rounds the weights, which can undo a short fine-tune. How much of an update it "
            f"removes cannot be measured{_cause(start)}"
        )
    else:
        harm = f"removes {_percent(rounding.removed)} of the update that training made, by rounding"
    log.warning(f"export_dtype={dtype} {harm}. export_dtype=float32 keeps all of it")


def _kept(rounding: Rounding) -> str:
    if rounding.is_exact or rounding.removed is None:
        return "holds the weights exactly"
    return f"loses only {_percent(rounding.removed)} of the update"


def _cause(start: Start) -> str:
    return f", as {start.unknown_because}" if start.unknown_because else ""


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(jnp.dtype(dtype)).astype(np.float32)


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.astype(np.float64)))
