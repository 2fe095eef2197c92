"""Chooses the backend for `backend="auto"`.

The choice depends on the device and the shapes, never on a timing, so every host and every restart
of a run chooses alike.
"""

import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_kernels import limits, masks, trials
from maxtext_kernels.limits import Problem
from maxtext_kernels.operands import Masking, Options
from maxtext_kernels.target import Target, current_target

# Each backend is a module of that name in this package.
BACKENDS = ("cpu", "gpu", "triton", "tpu", "cudnn", "xla", "reference")
# cuDNN comes first, as its backward pass does five matmuls a tile. Ours, to be deterministic, does
# seven.
PREFERRED = {"cpu": ["cpu"], "gpu": ["cudnn", "gpu", "triton"], "tpu": ["tpu"]}
_TRIAL_LENGTH = 1100
_TRIAL_CAP = 1.5  # Low enough to matter: the scores have a spread of 1.
_AFTER_A_HANG = {"cudnn": "triton", "gpu": "triton"}
log = logging.getLogger(__name__)

# (q, k, v, masking, options) -> (out, logsumexp), as in `operands.Results` and in base e. The
# offset is int32 [B]. cuDNN returns None for the log-sum-exp.
Backend = Callable[
    [jax.Array, jax.Array, jax.Array, Masking, Options], tuple[jax.Array, jax.Array | None]
]


def load(backend: str) -> Backend:
    """Imports a backend and returns its function, so that Pallas is loaded only when it is used."""
    return importlib.import_module(f"maxtext_kernels.{backend}").attention


@functools.cache
def choose(problem: Problem, target: Target) -> str:
    """Returns the first preferred backend that supports the problem and passes `trial`.

    Falls back to "xla", with a warning that says why.
    """
    for backend in PREFERRED[target.platform]:
        cause = limits.obstacle(backend, problem, target)
        if cause and not _is_expected_to_run(backend, target):
            continue
        if not cause and target.platform != "cpu" and target.is_present:
            cause = trial(
                backend,
                problem.head_size,
                problem.dtype,
                problem.value_size,
                problem.has_cap,
                problem.has_depths,
            )
        if not cause:
            log.info("attention: the %s backend, on %s", backend, target.kind)
            return backend
        log.warning("attention: the %s backend %s; taking the next", backend, cause)
    log.warning("attention: the portable xla backend, on %s", target.kind)
    return "xla"


def _is_expected_to_run(backend: str, target: Target) -> bool:
    """Returns whether to warn if this backend does not support the problem.

    That is normal for cuDNN, which takes no mask, and for the Hopper kernel on any other GPU.
    """
    return backend != "cudnn" and (backend != "gpu" or target.capability == limits.HOPPER)


@functools.cache
def trial(
    backend: str,
    head_size: int,
    dtype: str,
    value_size: int = 0,
    has_cap: bool = False,
    has_depths: bool = False,
) -> str:
    """Tests the backend against the reference on a small input, forward and backward.

    The other arguments are the fields of `Problem` for which a different kernel is compiled. See
    `trials.verdict` for the result.
    """
    length = _TRIAL_LENGTH
    if backend == "tpu":  # Use nearly three of the chip's largest tiles, which need the most VMEM.
        length = 3 * limits.tpu_max_tile(current_target()) - 60
    is_causal = backend == "cudnn"
    problem = Problem(
        1, length, length, head_size, dtype, is_causal, has_cap, has_depths, value_size
    )
    return trials.verdict(
        f"the {backend} attention backend",
        lambda: _greatest_error(backend, problem),
        f"Set attention={_AFTER_A_HANG.get(backend, 'xla')} to go without it, and run "
        "`maxtext doctor` to see which backends work on this machine",
    )


def _greatest_error(backend: str, problem: Problem) -> float:
    """Returns the greatest relative error among the results and the three gradients."""
    rng, length, head_size = np.random.default_rng(0), problem.keys, problem.head_size
    value_size = problem.value_size or head_size
    q, k, v, d_out = (
        rng.standard_normal((1, length, *head)).astype(jnp.dtype(problem.dtype))
        for head in ((2, head_size), (1, head_size), (1, value_size), (2, value_size))
    )
    parents, is_cudnn = np.arange(length) - 1, backend == "cudnn"
    if not is_cudnn:  # A fork and a second tree make tiles of every kind.
        parents[[length * 6 // 11, length * 10 // 11]] = length * 5 // 11, -1
    masking = Masking(masks.tree(parents[None]), np.zeros(1, np.int32), is_causal=is_cudnn)
    if problem.has_depths:  # The window is shorter than the trunk, and than either branch.
        depths = masks.depths(masking.ends)
        masking = dataclasses.replace(masking, depths=depths, window=length // 12)
    options = Options(head_size**-0.5, soft_cap=_TRIAL_CAP if problem.has_cap else 0)
    d_logsumexp = None if is_cudnn else rng.standard_normal((1, 2, length), np.float32)

    def results(name: str, dtype: str) -> list[np.ndarray]:
        def op(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array | None]:
            out, logsumexp = load(name)(q, k, v, masking, options)
            return out, None if is_cudnn else logsumexp

        def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> object:
            outputs, backward = jax.vjp(op, q, k, v)
            return outputs, backward((d_out, d_logsumexp))

        return trials.results(both_passes, *(x.astype(jnp.dtype(dtype)) for x in (q, k, v, d_out)))

    return trials.greatest_error(results(backend, problem.dtype), results("reference", "float32"))
