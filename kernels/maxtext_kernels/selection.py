"""What `backend="auto"` means. It depends on the device and the shapes, never on a timing, so
every host and every restart of a run chooses alike."""

import functools
import importlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_kernels import limits, masks
from maxtext_kernels.limits import Problem
from maxtext_kernels.target import Target

BACKENDS = ("cpu", "gpu", "tpu", "cudnn", "xla", "reference")  # Each is a module beside this one.
# cuDNN's backward pass makes five products of a tile, where ours, which is repeatable, makes seven.
_PREFERRED = {"cpu": ["cpu"], "gpu": ["cudnn", "gpu"], "tpu": ["tpu"]}
_TRIAL_LENGTH, _TRIAL_TOLERANCE = 1100, 0.03
log = logging.getLogger(__name__)


def load(backend: str) -> Callable[..., jax.Array]:
    """`(q, k, v, mask, offsets, scale) -> out`. Pallas is imported only when it is used."""
    return importlib.import_module(f"maxtext_kernels.{backend}").attention


@functools.cache
def choose(problem: Problem, target: Target) -> str:
    for backend in _PREFERRED[target.platform]:
        cause = limits.obstacle(backend, problem, target)
        if cause and backend == "cudnn":  # Most rows are not for it, and ours come next.
            continue
        if not cause and target.platform != "cpu" and target.is_present:
            cause = trial(backend, problem.head_size, problem.dtype)
        if not cause:
            log.info("attention: the %s backend, on %s", backend, target.kind)
            return backend
        log.warning("attention: the %s backend %s; taking the next", backend, cause)
    log.warning("attention: the portable xla backend, on %s", target.kind)
    return "xla"


@functools.cache
def trial(backend: str, head_size: int, dtype: str) -> str:
    """Runs the backend beside the reference on a small input. Says what went wrong, if anything."""
    try:
        with ThreadPoolExecutor(1) as thread:  # There, nothing is being traced and no mesh is set.
            error = thread.submit(_greatest_error, backend, head_size, dtype).result()
    except Exception as failure:  # Whatever a compiler or a driver may raise.
        return f"failed its trial ({type(failure).__name__}: {str(failure)[:300]})"
    return "" if error < _TRIAL_TOLERANCE else f"is off by {error:.1%} in its trial"


def _greatest_error(backend: str, head_size: int, dtype: str) -> float:
    rng, length = np.random.default_rng(0), _TRIAL_LENGTH
    arrays = [
        jnp.asarray(rng.standard_normal((1, length, heads, head_size)), dtype)
        for heads in (2, 1, 1, 2)
    ]
    parents = np.arange(length) - 1
    if backend != "cudnn":  # A fork and a second tree make tiles of every kind.
        parents[[600, 1000]] = 520, -1
    mask, offset = masks.tree(parents[None]), np.zeros(1, np.int32)

    def results(name: str, *arrays: jax.Array) -> list[np.ndarray]:
        def both_passes(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            op = functools.partial(load(name), mask=mask, offset=offset, scale=head_size**-0.5)
            out, backward = jax.vjp(op, *arrays[:3])
            return out, *backward(arrays[3])

        mesh = jax.sharding.Mesh(jax.local_devices()[:1], "device")  # As a trainer calls it.
        run = jax.shard_map(
            both_passes, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
        return [np.asarray(x, np.float32) for x in jax.jit(run)(*arrays)]

    ours = results(backend, *arrays)
    expected = results("reference", *(x.astype(jnp.float32) for x in arrays))
    pairs = zip(ours, expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))
