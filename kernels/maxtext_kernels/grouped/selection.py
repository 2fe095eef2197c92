"""Chooses the grouped matmul's backend for `backend="auto"`."""

import functools
import importlib
import logging

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_kernels import limits, trials
from maxtext_kernels.grouped.operands import Backend, Layer
from maxtext_kernels.target import Target

# Groups of no rows, of one, and of several of the largest tiles. The last rows are in no group.
_TRIAL_SIZES, _TRIAL_ROWS = (0, 300, 1, 0, 170), 520
_TRIAL_INPUTS, _TRIAL_OUTPUTS = 200, 264
log = logging.getLogger(__name__)


def load(backend: str) -> Backend:
    """Imports a backend, so that Pallas is loaded only when it is used."""
    return importlib.import_module(f"maxtext_kernels.grouped.{backend}").BACKEND


def preferred(target: Target) -> str:
    """Returns the name of the fastest backend that the device can run."""
    if target.platform != "gpu":
        return target.platform
    return "xla" if limits.obstacle_to_triton(target) else "triton"


@functools.cache
def choose(target: Target, dtype: str) -> str:
    """Returns the preferred backend if it passes its trial, and otherwise "xla", with a warning."""
    backend, cause = preferred(target), ""
    if backend == "xla":
        cause = limits.obstacle_to_triton(target)
    elif backend != "cpu" and target.is_present:
        cause = trial(backend, dtype)
    if cause:
        log.warning("The experts' matmuls are XLA's, with up to twice the work: ours %s", cause)
    return "xla" if cause else backend


def trial(backend: str, dtype: str) -> str:
    """Compares the backend's products with NumPy's. See `trials.verdict` for the result."""
    return trials.verdict(
        f"the grouped matmul's {backend} backend",
        lambda: _greatest_error(load(backend), dtype),
        "Run `maxtext doctor checks=experts`, and report what it finds",
    )


def _greatest_error(backend: Backend, dtype: str) -> float:
    rng, sizes = np.random.default_rng(0), np.array(_TRIAL_SIZES, np.int32)
    shapes = (
        (_TRIAL_ROWS, _TRIAL_INPUTS),
        (len(sizes), 2, _TRIAL_INPUTS, _TRIAL_OUTPUTS),
        (_TRIAL_ROWS, _TRIAL_OUTPUTS),
    )
    arrays = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]

    def products(rows: jax.Array, stack: jax.Array, d_y: jax.Array, sizes: jax.Array) -> object:
        return (
            backend.product(rows, Layer(stack, 1), sizes, False),
            backend.product(d_y, Layer(stack, 1), sizes, True),
            backend.outer(rows, d_y, sizes, dtype),
        )

    rows, stack, d_y = (x.astype(np.float32) for x in arrays)
    y, d_rows, d_matrices = map(np.zeros_like, (d_y, rows, stack[:, 1]))
    for group, end in enumerate(sizes.cumsum()):
        own, matrix = slice(end - sizes[group], end), stack[group, 1]
        y[own], d_rows[own] = rows[own] @ matrix, d_y[own] @ matrix.T
        d_matrices[group] = rows[own].T @ d_y[own]
    return trials.greatest_error(trials.results(products, *arrays, sizes), [y, d_rows, d_matrices])
