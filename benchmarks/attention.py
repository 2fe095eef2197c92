"""Attention, forward and backward: beside PyTorch's and XLA's on a CPU, and cuDNN's on a GPU."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import measure
from maxtext.commands.doctor.attention_cases import Case, with_dense_mask
from maxtext_kernels import attention, cpu, limits, masks
from maxtext_kernels.operands import Masking, Options
from maxtext_kernels.target import current_target

DENSE_LIMIT = 4096  # The peers hold T x T arrays, at least for the mask.
# Our speed over that of cuDNN on an H100. On packed rows and trees it is given a dense mask.
TARGETS = {"causal": 0.9, "packed": 3, "tree": 3}


CASES = [
    Case("causal", 2, 512, 9, 3, 64),  # SmolLM2-135M.
    Case("causal", 4, 512, 8, 8, 64),
    Case("causal", 1, 2048, 8, 8, 64),
    *(Case(kind, 1, 4096, 8, 2, 128) for kind in ("causal", "packed", "tree")),
    Case("causal", 1, 8192, 8, 8, 64),
    Case("causal", 1, 4096, 1, 1, 128),
    *(Case(kind, 1, 40_960, 1, 1, 128) for kind in ("causal", "packed", "tree")),
    *(
        Case(kind, 1, 4096, 8, 2, 128, window=window)
        for kind in ("causal", "tree")
        for window in (128, 256, 512, 1024)
    ),
    *(Case("causal", 1, 4096, 8, 2, 128, soft_cap=50, window=window) for window in (0, 512)),
    Case("causal", 1, 2048, 8, 8, 192, value_size=128),  # DeepSeek.
]


def both_passes(case: Case, op: Callable[..., jax.Array], dtype: str) -> tuple[measure.Timer, int]:
    """Returns a timer of both passes, and the bytes that XLA allots beyond operands and results."""
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.standard_normal(shape), dtype) for shape in case.shapes()]

    def run(mask: jax.Array, *arrays: jax.Array) -> object:
        out, backward = jax.vjp(lambda *qkv: op(*qkv, mask), *arrays[:3])
        return out, backward(arrays[3])

    mask = jnp.asarray(case.mask())
    compiled = jax.jit(run).lower(mask, *arrays).compile()
    return measure.timer(lambda: compiled(mask, *arrays)), measure.extra_bytes(compiled)


def dense(
    case: Case,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    implementation: Any = None,
) -> jax.Array:
    """Returns JAX's own attention, with a dense mask where the case needs one."""
    return with_dense_mask(q, k, v, None if case.kind == "causal" else mask, implementation)


def cpp_kernel(
    case: Case, instruction_set: str, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array
) -> jax.Array:
    """Returns the C++ kernel's output on one instruction set, which `attention` cannot name."""
    masking = Masking(mask, offset=jnp.zeros(len(mask), np.int32))
    if case.window:  # As in a model, the mask is narrowed first. That is timed too.
        depths = jnp.asarray(masks.depths(case.mask()))
        ends = masks.window(mask, case.window, depths)
        masking = dataclasses.replace(masking, ends=ends, depths=depths, window=case.window)
    options = Options(case.size**-0.5, soft_cap=case.soft_cap)
    return cpu.attention(q, k, v, masking, options, instruction_set).out


def contenders(case: Case, backend: str | None) -> dict[str, Callable[..., jax.Array]]:
    """Returns each op to time: our kernels for this device, or the one named, and then cuDNN."""
    target = current_target()
    problem = case.problem("bfloat16", is_causal=False)
    candidates = ["gpu", "triton", "xla"] if target.platform == "gpu" else [target.platform, "xla"]
    usable = [name for name in candidates if not limits.obstacle(name, problem, target)]
    # The portable backend is slow, and is timed only where it is what a job would get.
    names = [backend] if backend else usable[:-1] or usable
    ops: dict[str, Callable[..., jax.Array]] = {
        name: functools.partial(attention, backend=name) for name in names
    }
    if target.platform == "gpu":
        ops["cuDNN"] = functools.partial(dense, case, implementation="cudnn")
    return ops


def on_accelerator(options: argparse.Namespace) -> None:
    """Prints the speed of each of this accelerator's backends, and on a GPU how they compare."""
    rows, results = [], {}
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, bfloat16")
    for length, kind in itertools.product(options.lengths, TARGETS):
        batch = max(1, 16_384 // length) if length >= 4096 else 1
        case = Case(kind, batch, length, 32, 8, options.head_size)
        if options.only not in str(case):
            continue
        ops, timers = contenders(case, options.backend), {}
        for name, op in ops.items():
            try:
                (timer := both_passes(case, op, "bfloat16")[0])()
                timers[name] = timer
            except (RuntimeError, NotImplementedError) as error:
                if name != "cuDNN":  # Its dense mask may not fit.
                    raise
                print(f"cuDNN cannot run {case}: {str(error)[:200]}")
        results[str(case)] = seconds = measure.race(timers, options.rounds)
        row = {"Case": str(case)}
        for name, taken in seconds.items():
            row[name] = f"{1000 * taken:.2f} ms, {case.flops() / taken / 1e12:.3g} TFLOP/s"
            if name != "cuDNN" and "cuDNN" in seconds:
                row[name] += f", {seconds['cuDNN'] / taken:.2f}x cuDNN"
        rows.append(row | ({"Target": f"{TARGETS[kind]}x cuDNN"} if "cuDNN" in ops else {}))
    measure.print_table(rows)
    measure.write_json(options.json, results)


def on_cpu(options: argparse.Namespace) -> None:
    """Prints the speed of the C++ kernel, beside PyTorch's and XLA's."""
    peak = measure.describe_machine(options.isa)
    torch = measure.TorchPeer(
        options.torch, "attention", **measure.AS_AVX2 if options.isa == "avx2" else {}
    )
    rows, results = [], {}
    for case in (case for case in CASES if options.only in str(case)):
        ours = functools.partial(cpp_kernel, case, options.isa)
        timer, extra_bytes = both_passes(case, ours, "float32")
        timers = {"ours": timer, "ours, bfloat16": both_passes(case, ours, "bfloat16")[0]}
        if case.length <= DENSE_LIMIT:
            mask = None if case.kind == "causal" else case.mask()[0].tolist()
            timers |= torch.timers(
                shapes=case.shapes(), mask=mask, soft_cap=case.soft_cap, window=case.window
            )
        if case.length <= DENSE_LIMIT and not options.no_dense and not case.settings():
            timers["XLA dense"] = both_passes(case, functools.partial(dense, case), "float32")[0]
        rounds = options.rounds if case.length <= DENSE_LIMIT else 1
        results[str(case)] = seconds = measure.race(timers | peak, rounds)
        extra = {"Extra MB": f"{extra_bytes / 1e6:.1f}"}
        rows.append({"Case": str(case)} | measure.cells(seconds, case.flops()) | extra)
    measure.print_table(rows)
    measure.write_json(options.json, results)


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--isa", default=cpu.INSTRUCTION_SETS[0], choices=cpu.INSTRUCTION_SETS)
    parser.add_argument("--no-dense", action="store_true", help="leave out XLA, which is slow")
    parser.add_argument("--backend", help="time this one on the accelerators' cases, on any device")
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16_384, 40_960])
    parser.add_argument("--head-size", type=int, default=128, help="in the accelerators' cases")
    options = parser.parse_args()
    (on_accelerator if options.backend or jax.default_backend() != "cpu" else on_cpu)(options)


if __name__ == "__main__":
    main()
