"""Runs the Pallas kernels on a CPU, in their interpreters, and fails if those find a race.

The interpreters have effects that `jax.checkpoint` refuses, and one state for the whole process.
In a process of their own, behind a callback, they work under any transformation and on any mesh.
"""

import contextlib
import dataclasses
import functools
import io
import math
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from maxtext_kernels import tiled
from maxtext_kernels.operands import Gradients, Masking, Options, Results
from maxtext_kernels.target import current_target
from maxtext_kernels.tiled import Tree

# A pass of `tiled.Passes` that first takes its interpreter's parameters, or None to be compiled.
Kernel = Callable[..., Any]
_MESSAGE_LIMIT = 20_000
_one_at_a_time = threading.Lock()


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A kernel with its static arguments. Unlike a `partial`, it equals its pickled copy."""

    kernel: Kernel
    params: Any
    settings: tuple[tuple[str, Hashable], ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.kernel(self.params, *arguments, **dict(self.settings))


def on_this_target(
    forward: Kernel, backward: Kernel, params: Any, log_base: float = math.e, **settings: Hashable
) -> tiled.Passes:
    """Returns the passes compiled for an accelerator, or on a CPU interpreted with `params`.

    Both kernels are given `settings` as keyword arguments.
    """
    is_interpreted = current_target().platform == "cpu"
    bound_forward, bound_backward = (
        _Bound(kernel, params if is_interpreted else None, tuple(settings.items()))
        for kernel in (forward, backward)
    )
    if not is_interpreted:
        return tiled.Passes(bound_forward, bound_backward, log_base)

    def interpreted_forward(
        q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
    ) -> Results:
        templates = tiled.forward_templates(q, v)
        return _call(bound_forward, templates, (q, k, v, masking, options))

    def interpreted_backward(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        masking: Masking,
        options: Options,
        results: Results,
        cotangents: Results,
    ) -> Gradients:
        arguments = q, k, v, masking, options, results, cotangents
        return _call(bound_backward, Gradients(q, k, v), arguments)

    return tiled.Passes(interpreted_forward, interpreted_backward, log_base)


def _call(bound: _Bound, templates: Tree, arguments: tuple[Any, ...]) -> Tree:
    """Calls the kernel in the other process. Its results are shaped like `templates`."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), templates)
    request = functools.partial(_request, bound)
    return jax.pure_callback(request, types, arguments, vmap_method="sequential")


@functools.cache
def _process() -> Any:
    """Starts the interpreters' process. It ends when its input closes, as when this one ends."""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    # XLA sizes its pool by these. With one core's one thread, a kernel's warpgroups would deadlock.
    variables |= {"NPROC": "4", "PJRT_NPROC": "4"}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-c", f"import {__name__} as interpreter; interpreter.serve()"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables
    )


def _request(bound: _Bound, arguments: tuple[Any, ...]) -> Any:
    request = bound, jax.tree.map(np.asarray, arguments)
    with _one_at_a_time:
        process = _process()
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        answer = pickle.load(process.stdout)
        if isinstance(answer, str):
            _process.cache_clear()
            process.communicate()
            raise RuntimeError(
                f"interpreting {bound.kernel.__module__}.{bound.kernel.__name__} failed:\n{answer}"
            )
    return answer


@functools.partial(jax.jit, static_argnums=0)
def _interpret(bound: _Bound, arguments: tuple[Any, ...]) -> Any:
    return bound(*arguments)


def serve() -> None:
    """Answers each pickled request on stdin with the kernel's results, or an error's text."""
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        with contextlib.redirect_stdout(io.StringIO()) as printed:  # Races are only printed.
            try:
                results = jax.tree.map(np.asarray, _interpret(*request))
            except Exception:
                traceback.print_exc(file=printed)
        pickle.dump(printed.getvalue()[:_MESSAGE_LIMIT] or results, sys.stdout.buffer)
        sys.stdout.buffer.flush()
