"""The probe of one attention backend: its results against the reference's, and its speed.

Every device of the process gets a row of its own, so that one faulty device is found.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.commands.doctor import measure
from maxtext.commands.doctor.attention_cases import KINDS, Case, with_dense_mask
from maxtext.commands.doctor.findings import Finding, Status, verdict
from maxtext.commands.doctor.measure import Doing
from maxtext_kernels import attention, limits, selection
from maxtext_kernels.target import current_target

Op = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]  # Of q, k, v and the mask.

_CHECKED = [("bfloat16", 64), ("bfloat16", 128), ("bfloat16", 256), ("float32", 64)]
_CHECKED_LENGTH = 1600  # It has tiles of every kind, and no backend's tile divides it.
_TOLERANCES = {"bfloat16": 0.03, "float32": 0.001}
_RESULTS = "out", "d_q", "d_k", "d_v"


def usable_backends() -> dict[str, str]:
    """Returns each backend for this kind of device, with why it cannot run here, or with ""."""
    backends = [*selection.PREFERRED[current_target().platform], "xla"]
    return {name: _obstacle(name, *_CHECKED[0]) for name in backends}


def probe(doing: Doing, backend: str) -> Iterator[Finding]:
    """Yields a finding for the backend's results, and one for its speed under each kind of mask."""
    yield _check(backend, doing)
    is_cpu = jax.default_backend() == "cpu"
    shape, dtype = ((2048, 4, 2, 128), "float32") if is_cpu else ((8192, 32, 8, 128), "bfloat16")
    causal = Case("causal", jax.local_device_count(), *shape)
    arrays, compiled = _operands(causal, dtype), {}
    for kind in KINDS:
        case = dataclasses.replace(causal, kind=kind)
        doing(f"timing {case}")
        op = _cudnn_given_a_mask if backend == "cudnn" and kind != "causal" else _ours(backend)
        if op not in compiled:
            compiled[op] = _compile(op, case, dtype)
        seconds = measure.seconds(functools.partial(compiled[op], _placed(case.mask()), *arrays))
        tflops = case.flops() / case.batch / seconds / 1e12
        detail = f"{seconds * 1000:.3g} ms, {tflops:.3g} TFLOP/s"
        if op is _cudnn_given_a_mask:
            detail += ", given a dense mask"
        figures = {"backend": backend, "mask": kind, "case": str(case), "dtype": dtype}
        figures_of_speed = {"seconds": seconds, "tflops": tflops}
        yield Finding(f"attention {backend}, {kind}", Status.OK, detail, figures | figures_of_speed)


def _check(backend: str, doing: Doing) -> Finding:
    """Compares the output and the gradients with the reference's, in all that the backend takes."""
    taken = [(dtype, size) for dtype, size in _CHECKED if not _obstacle(backend, dtype, size)]
    kinds = KINDS[:1] if backend == "cudnn" else KINDS

    def case(kind: str, size: int) -> Case:
        return Case(kind, jax.local_device_count(), _CHECKED_LENGTH, 2, 1, size)

    def compile_both(dtype: str, size: int) -> tuple[Any, Any]:
        ours = _compile(_ours(backend), case("causal", size), dtype)
        return ours, _compile(_ours("reference"), case("causal", size), "float32")

    doing("compiling")
    with ThreadPoolExecutor(len(taken)) as compilers:
        programs = list(compilers.map(lambda pair: compile_both(*pair), taken))
    errors, faults = {}, []
    for (dtype, size), (ours, reference) in zip(taken, programs, strict=True):
        arrays = _operands(case("causal", size), dtype)
        widened = [_placed(np.asarray(x, np.float32)) for x in arrays]
        for kind in kinds:
            doing(f"running {(name := f'{kind} in {dtype} with head size {size}')}")
            mask = _placed(case(kind, size).mask())
            found = np.array(list(map(_errors, ours(mask, *arrays), reference(mask, *widened))))
            result, device = np.unravel_index(found.argmax(), found.shape)  # A NaN comes first.
            errors[name] = float(found[result, device])
            if not errors[name] <= _TOLERANCES[dtype]:
                faults.append(
                    f"{_RESULTS[result]} is off by {errors[name]:.1%} on local device {device}, "
                    f"for {name}"
                )
    detail = f"{len(errors)} cases are within {max(errors.values()):.2%} of the reference"
    if faults:
        detail = f"{faults[0]}; {len(faults)} of {len(errors)} cases are wrong"
    return Finding(f"attention {backend}", verdict(not faults), detail, {"errors": errors})


def _errors(ours: jax.Array, expected: jax.Array) -> np.ndarray:
    """Returns each row's relative error: that of the whole, or of its worst element if greater."""
    found, right = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (ours, expected))
    norms = (functools.partial(np.linalg.norm, ord=order, axis=1) for order in (2, np.inf))
    return np.max([norm(found - right) / norm(right) for norm in norms], axis=0)


def _obstacle(backend: str, dtype: str, size: int) -> str:
    problem = limits.Problem(1, _CHECKED_LENGTH, _CHECKED_LENGTH, size, dtype, is_causal=True)
    return limits.obstacle(backend, problem, current_target())


@functools.cache
def _ours(backend: str) -> Op:
    def op(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
        return attention(q, k, v, None if backend == "cudnn" else mask, backend=backend)

    return op


def _cudnn_given_a_mask(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    """Runs cuDNN as one would without our kernels. Training never does, so it is only timed."""
    return with_dense_mask(q, k, v, mask, "cudnn")


def _compile(op: Op, case: Case, dtype: str) -> jax.stages.Compiled:
    """Returns the program `(mask, q, k, v, d_out) -> (out, d_q, d_k, d_v)`."""

    def both_passes(mask: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        out, backward = jax.vjp(lambda q, k, v: op(q, k, v, mask), *arrays[:3])
        return out, *backward(arrays[3])

    mesh = measure.local_mesh()
    like = functools.partial(jax.ShapeDtypeStruct, sharding=measure.by_device(mesh))
    arguments = like((case.batch, case.length), "int32"), *(like(x, dtype) for x in _shapes(case))
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.set_mesh(mesh))
        if dtype == "float32":
            settings.enter_context(jax.default_matmul_precision("highest"))
        return measure.on_each_device(both_passes, mesh).lower(*arguments).compile()


def _shapes(case: Case) -> list[tuple[int, ...]]:
    heads = case.heads, case.kv_heads, case.kv_heads, case.heads
    return [(case.batch, case.length, count, case.size) for count in heads]


def _operands(case: Case, dtype: str) -> list[jax.Array]:
    """Returns random q, k, v and d_out. All rows are alike, so that they are quick to make."""
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal(x[1:], np.float32).astype(jnp.dtype(dtype)) for x in _shapes(case))
    return [_placed(np.broadcast_to(row, (case.batch, *row.shape))) for row in rows]


def _placed(array: np.ndarray) -> jax.Array:
    return jax.device_put(array, measure.by_device(measure.local_mesh()))
