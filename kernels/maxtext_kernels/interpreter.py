"""Runs the Pallas kernels on a CPU, in their interpreters, and fails if those find a race.

The interpreters have effects that `jax.checkpoint` refuses, and one state for the whole process.
In a process of their own, behind a callback, they work under any transformation and on any mesh.
"""

import contextlib
import functools
import io
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from maxtext_kernels import tiled
from maxtext_kernels.target import current_target
from maxtext_kernels.tiled import Arrays

# A pass that first takes its interpreter's parameters, or None to be compiled.
Kernel = Callable[..., Arrays]
_MESSAGE_LIMIT = 20_000
_one_at_a_time = threading.Lock()


def on_this_target(forward: Kernel, backward: Kernel, params: Any) -> tiled.Passes:
    """Compiled, or on a CPU interpreted with these parameters."""
    if current_target().platform != "cpu":
        return tiled.Passes(functools.partial(forward, None), functools.partial(backward, None))
    return tiled.Passes(*(functools.partial(_call, f, params) for f in (forward, backward)))


def _call(kernel: Kernel, params: Any, scale: float, *operands: jax.Array) -> Arrays:
    q, is_forward = operands[0], kernel.__name__ == "forward"
    results = (q, tiled.like_statistics(q)) if is_forward else operands[:3]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    ask = functools.partial(_ask, kernel, params, scale)
    return tuple(jax.pure_callback(ask, types, *operands, vmap_method="sequential"))


@functools.cache
def _process() -> Any:
    """It ends when its input closes, which is when this process ends."""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-c", f"import {__name__} as interpreter; interpreter.serve()"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables
    )


def _ask(kernel: Kernel, params: Any, scale: float, *operands: jax.Array) -> list[np.ndarray]:
    request = kernel, params, scale, list(map(np.asarray, operands))
    with _one_at_a_time:
        process = _process()
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        answer = pickle.load(process.stdout)
        if isinstance(answer, str):
            _process.cache_clear()
            process.communicate()
            raise RuntimeError(
                f"interpreting {kernel.__module__}.{kernel.__name__} failed:\n{answer}"
            )
    return answer


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _interpret(kernel: Kernel, params: Any, scale: float, operands: list[jax.Array]) -> Arrays:
    return kernel(params, scale, *operands)


def serve() -> None:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        with contextlib.redirect_stdout(io.StringIO()) as printed:  # Races are only printed.
            try:
                results = list(map(np.asarray, _interpret(*request)))
            except Exception:
                traceback.print_exc(file=printed)
        pickle.dump(printed.getvalue()[:_MESSAGE_LIMIT] or results, sys.stdout.buffer)
        sys.stdout.buffer.flush()
