"""What the benchmarks share: timing in turns, peers in their own interpreters, and tables."""

import argparse
import json
import os
import platform
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxtext.cli import process
from maxtext.data.text.tokenizers import CORES
from maxtext.parallel.mesh import AXES
from maxtext_kernels import cpu

HERE = Path(__file__).absolute().parent
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_SHORT_SECONDS = 2
# Our command makes glibc keep freed memory. This does so for a peer, and gives it huge pages too.
_MALLOC = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0xffffffffff:glibc.malloc.hugetlb=1"
# What holds PyTorch and its libraries to AVX2, as MAXTEXT_MAX_ISA=avx2 holds us.
AS_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "rounds": {"type": int, "default": 7, "help": "timed runs of each contender"},
    "torch": {"default": "python3", "help": "an interpreter that has PyTorch"},
    "only": {"default": "", "help": "run the cases whose name contains this"},
    "json": {"type": Path, "help": "also write the seconds to this file"},
}
Timer = Callable[[], float]  # Does the work once, and returns its seconds.


def parser(
    description: str | None, shared: Iterable[str] = _SHARED_OPTIONS
) -> argparse.ArgumentParser:
    """Sets up the process, and returns a parser with the `shared` options that are named."""
    os.chdir(os.environ.pop("BUILD_WORKING_DIRECTORY", "."))
    process.keep_freed_memory()  # As the trainer does, and before anything starts JAX.
    result = argparse.ArgumentParser(description=description)
    for name in shared:
        result.add_argument(f"--{name}", **_SHARED_OPTIONS[name])
    return result


def write_json(path: Path | None, results: Any) -> None:
    """Writes the results to the file that --json names, if it was given."""
    if path:
        path.write_text(json.dumps(results, indent=1))


def one_device() -> jax.sharding.Mesh:
    """Returns a mesh of the first device alone. On such a mesh the trainer uses its C++ matmul."""
    return jax.sharding.Mesh(np.reshape(jax.devices()[:1], [1] * len(AXES)), AXES)


def timer(work: Callable[[], Any]) -> Timer:
    """Returns a timer of work that returns JAX arrays."""

    def run() -> float:
        started = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - started

    return run


def extra_bytes(program: jax.stages.Compiled) -> int:
    """Returns the bytes that XLA allots beyond the program's arguments and results."""
    sizes = program.memory_analysis()
    assert sizes
    return sizes.temp_size_in_bytes


def race(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Runs the timers in turns, and returns each one's median seconds.

    Taking turns keeps the comparison fair on a machine whose speed drifts.
    """
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds + 1):  # The first round compiles and warms up.
        for name, run in timers.items():
            time.sleep(0.05)  # Lets the previous contender's threads stop spinning.
            taken = run()
            # A short run after an idle spell pays for cold caches and pages; training does not.
            seconds[name].append(run() if taken < _SHORT_SECONDS else taken)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def describe_machine(instruction_set: str = cpu.INSTRUCTION_SETS[0]) -> dict[str, Timer]:
    """Prints a line about the machine, and returns a timer of its peak FMA rate, as "peak".

    That timer gives the seconds for one GFLOP. It joins each race, because on a shared machine the
    peak drifts too. Outside Bazel, which builds its program, the result is empty.
    """
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    machine = name[1] if name else platform.machine()
    print(f"{machine}, {CORES} cores, {instruction_set}, JAX {jax.__version__}")
    if not (HERE / "fma_peak").exists():
        return {}
    command = [str(HERE / "fma_peak"), instruction_set, str(CORES)]
    return {"peak": lambda: 1 / float(subprocess.check_output(command))}


def cells(seconds: Mapping[str, float], flops: float) -> dict[str, str]:
    """Returns a table's row: each contender's time, its ratio to ours, and our speed."""
    ours, row = seconds["ours"], {}
    for name, value in seconds.items():
        if name != "peak":
            row[name] = f"{value:.3f} s" + ("" if "ours" in name else f" ({value / ours:.2f}x)")
    row["GFLOP/s"] = f"{flops / ours / 1e9:.0f}"
    if peak := seconds.get("peak"):
        row["Of FMA peak"] = f"{flops / ours / 1e9 * peak:.0%} of {1 / peak:.0f}"
    return row


def own_environment() -> dict[str, str]:
    """Returns the variables with which a child process imports the same packages as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def peer_environment() -> dict[str, str]:
    """Returns our variables, without those that would put our packages ahead of a peer's."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def torch_environment() -> dict[str, str]:
    """Returns a peer's variables, with PyTorch's best malloc, and AVX2 if that is all we use."""
    held = AS_AVX2 if cpu.INSTRUCTION_SETS[0] == "avx2" else {}
    return peer_environment() | {"GLIBC_TUNABLES": _MALLOC} | held


def start_peer(
    python: str, script: str, arguments: Sequence[str], **variables: str
) -> subprocess.Popen[str]:
    """Starts one of this folder's scripts in PyTorch's interpreter, with pipes to and from it."""
    return subprocess.Popen(
        [python, HERE / script, *arguments],
        env=torch_environment() | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def children_cpu_seconds() -> float:
    """Returns the processor time of all the child processes that have ended so far."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peak_bytes(process: subprocess.Popen[str]) -> int:
    """Returns the most memory that a running process has had resident; 0 if that is not known.

    The figure that `wait4` gives would count this process's own peak too.
    """
    status = Path(f"/proc/{process.pid}/status")
    found = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else 0


class TorchPeer:
    """Runs one case of torch_peer.py in another interpreter, as PyTorch is not a dependency."""

    def __init__(self, python: str, case: str, **variables: str) -> None:
        self.version = ""  # Stays empty if the interpreter lacks what the case needs.
        self.peak_bytes = 0  # Known once it has ended.
        if shutil.which(python):
            self._process = start_peer(python, "torch_peer.py", [case], **variables)
            self.version = self._reply()
        print(f"PyTorch: {self.version or f'not installed for {python} (see --torch)'}")

    def __enter__(self) -> "TorchPeer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.version and self._process.stdin:
            self.peak_bytes = peak_bytes(self._process)
            self._process.stdin.close()
            self._process.wait()

    def timers(self, **arguments: Any) -> dict[str, Timer]:
        """Returns PyTorch's timer for a case with these arguments; none if it is not installed."""
        if not self.version:
            return {}
        self._ask(arguments)
        return {"PyTorch": lambda: float(self._ask(None))}

    def _ask(self, request: Any) -> str:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> str:
        assert self._process.stdout
        return self._process.stdout.readline().strip()


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Prints rows as a Markdown table, ready for docs/performance.md."""
    if not rows:
        return
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([row.get(name, "-") for name in columns] for row in rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print()
