"""Checks one attention backend against the reference, and measures its speed.

Every device of the process gets a row of its own, so that one faulty device is found.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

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
# The layers of Gemma 2, gpt-oss and DeepSeek, in bfloat16. The cap is low enough to matter.
_LAYERS: list[dict[str, Any]] = [
    {"size": 256, "soft_cap": 2, "window": 300},
    {"size": 64, "window": 128},
    {"size": 192, "value_size": 128},
]
_CHECKED_LENGTH = 1600  # It has tiles of every kind, and no backend's tile divides it.
_TOLERANCES = {"bfloat16": 0.03, "float32": 0.001}
_RESULTS = "out", "d_q", "d_k", "d_v"


class _Check(NamedTuple):
    """One compiled program, and the kinds of mask that it is run with."""

    case: Case
    dtype: str
    kinds: Sequence[str]


def usable_backends() -> dict[str, str]:
    """Maps each backend for this kind of device to why it cannot run here, or to "" if it can."""
    backends = [*selection.PREFERRED[current_target().platform], "xla"]
    return {name: _obstacle(name, "bfloat16", _checked_case(64)) for name in backends}


def probe(doing: Doing, backend: str) -> Iterator[Finding]:
    """Yields findings for the backend's results, and one for its speed under each kind of mask."""
    kinds = KINDS[:1] if backend == "cudnn" else KINDS
    plain = [_Check(_checked_case(size), dtype, kinds) for dtype, size in _CHECKED]
    layers = [_Check(_checked_case(**layer), "bfloat16", ["tree"]) for layer in _LAYERS]
    for suffix, checks in ("", plain), (", other layers", layers):
        if taken := [check for check in checks if not _obstacle(backend, check.dtype, check.case)]:
            yield _check(f"attention {backend}{suffix}", backend, doing, taken)
    is_cpu = jax.default_backend() == "cpu"
    shape, dtype = ((2048, 4, 2, 128), "float32") if is_cpu else ((8192, 32, 8, 128), "bfloat16")
    causal = Case("causal", jax.local_device_count(), *shape)
    arrays, ours, compiled = _operands(causal, dtype), _ours(backend), {}
    for kind in KINDS:
        case = dataclasses.replace(causal, kind=kind)
        doing(f"timing {case}")
        op = _cudnn_given_a_mask if backend == "cudnn" and kind != "causal" else ours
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


def _check(name: str, backend: str, doing: Doing, checks: Sequence[_Check]) -> Finding:
    """Compares the output and the gradients with the reference's."""

    def compile_both(check: _Check) -> tuple[Any, Any]:
        ours = _compile(_ours(backend, check.case), check.case, check.dtype)
        return ours, _compile(_ours("reference", check.case), check.case, "float32")

    doing("compiling")
    with ThreadPoolExecutor(len(checks)) as compilers:
        programs = list(compilers.map(compile_both, checks))
    errors, faults = {}, []
    for (case, dtype, kinds), (ours, reference) in zip(checks, programs, strict=True):
        arrays = _operands(case, dtype)
        widened = [_placed(np.asarray(x, np.float32)) for x in arrays]
        for kind in kinds:
            label = ", ".join([f"{kind} in {dtype} with head size {case.size}", *case.settings()])
            doing(f"running {label}")
            mask = _placed(dataclasses.replace(case, kind=kind).mask())
            found = np.array(list(map(_errors, ours(mask, *arrays), reference(mask, *widened))))
            result, device = np.unravel_index(found.argmax(), found.shape)  # A NaN comes first.
            errors[label] = float(found[result, device])
            if not errors[label] <= _TOLERANCES[dtype]:
                faults.append(
                    f"{_RESULTS[result]} is off by {errors[label]:.1%} on local device {device}, "
                    f"for {label}"
                )
    detail = f"{len(errors)} cases are within {max(errors.values()):.2%} of the reference"
    if faults:
        detail = f"{faults[0]}; {len(faults)} of {len(errors)} cases are wrong"
    return Finding(name, verdict(not faults), detail, {"errors": errors})


def _errors(ours: jax.Array, expected: jax.Array) -> np.ndarray:
    """Returns the relative error of each row of the batch.

    It is the greater of the errors in the L2 norm and in the maximum norm.
    """
    found, right = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (ours, expected))
    norms = (functools.partial(np.linalg.norm, ord=order, axis=1) for order in (2, np.inf))
    return np.max([norm(found - right) / norm(right) for norm in norms], axis=0)


def _checked_case(size: int, **settings: Any) -> Case:
    return Case("tree", jax.local_device_count(), _CHECKED_LENGTH, 2, 1, size, **settings)


def _obstacle(backend: str, dtype: str, case: Case) -> str:
    return limits.obstacle(backend, case.problem(dtype, is_causal=True), current_target())


def _ours(backend: str, case: Case | None = None) -> Op:
    """Returns the op on this backend, with the case's cap and window if one is given."""

    def op(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
        given = None if backend == "cudnn" else mask
        settings = case.keywords(len(q)) if case else {}
        return attention(q, k, v, given, backend=backend, **settings)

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
    arguments = like((case.batch, case.length), "int32"), *(like(x, dtype) for x in case.shapes())
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.set_mesh(mesh))
        if dtype == "float32":
            settings.enter_context(jax.default_matmul_precision("highest"))
        return measure.on_each_device(both_passes, mesh).lower(*arguments).compile()


def _operands(case: Case, dtype: str) -> list[jax.Array]:
    """Returns random q, k, v and d_out. All rows are alike, so that they are quick to make."""
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal(x[1:], np.float32).astype(jnp.dtype(dtype)) for x in case.shapes())
    return [_placed(np.broadcast_to(row, (case.batch, *row.shape))) for row in rows]


def _placed(array: np.ndarray) -> jax.Array:
    return jax.device_put(array, measure.by_device(measure.local_mesh()))
