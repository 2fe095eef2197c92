"""The self-test at start-up, which an accelerator's kernel must pass before it is used.

A trial runs the kernel on a small input, and compares its results with a reference.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

_TOLERANCE = 0.03
_SECONDS = 300  # A trial takes a few, most of them in the compiler.


def verdict(name: str, measure_error: Callable[[], float], advice: str) -> str:
    """Runs a trial. Returns what went wrong, as the rest of a sentence, or "" if nothing did.

    Args:
      name: of the kernel.
      measure_error: runs the kernel, and returns its relative error.
      advice: what to do if it hangs.

    Raises:
      TimeoutError: if it hangs. A kernel that hangs keeps the device, so no other can be tried.
    """
    outcome: Future[float] = Future()

    def run() -> None:
        try:
            outcome.set_result(measure_error())
        except Exception as failure:  # Whatever a compiler or a driver may raise.
            outcome.set_exception(failure)

    # In a thread, nothing is being traced and no mesh is set. A daemon cannot delay the exit.
    thread = threading.Thread(target=run, name="kernel trial", daemon=True)
    thread.start()
    thread.join(_SECONDS)
    if not outcome.done():
        raise TimeoutError(
            f"{name} has not finished its start-up trial in {_SECONDS} s, and may have hung the "
            f"device. {advice}"
        )
    if failure := outcome.exception():
        return f"failed its trial ({type(failure).__name__}: {str(failure)[:300]})"
    error = outcome.result()
    return "" if error < _TOLERANCE else f"is off by {error:.1%} in its trial"


def results(function: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
    """Returns a function's results in float32. It runs under `shard_map`, as in the trainer."""
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], "device")
    run = jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return [np.asarray(x, np.float32) for x in jax.tree.leaves(jax.jit(run)(*arrays))]


def greatest_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Returns the greatest relative error among the arrays. It is NaN if any value is."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))
