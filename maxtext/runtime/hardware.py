"""The speed and memory of accelerators and hosts, and compile-only devices for absent hardware."""

import contextlib
import ctypes
import dataclasses
import importlib.util
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.experimental import topologies

from maxtext.errors import UserError
from maxtext.runtime import accelerators, topology
from maxtext.runtime.topology import GPUS_IN_A_HOST, Topology

GIB = 2**30
_H100_BYTES = 84_942_979_072
# Under version 2 of Linux's control groups, and under version 1.
_CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]


@dataclasses.dataclass(frozen=True)
class Chip:
    """The peak speed and the memory of one kind of accelerator, for one device as JAX counts it."""

    peak_tflops: float  # Dense bfloat16, with float32 sums.
    memory: int  # Bytes: what XLA may use of a TPU's memory, or all of a GPU's.
    bandwidth: float  # Bytes a second, to and from that memory.


# By a pattern of whole words in JAX's device kind. The first match is used.
_CHIPS = {
    "TPU v4$": Chip(275, int(30.75 * GIB), 1.23e12),
    "TPU v5 lite|TPU v5e": Chip(197, int(15.75 * GIB), 0.82e12),
    "TPU v5p?": Chip(459, 95 * GIB, 2.77e12),
    "TPU v6e?": Chip(918, int(31.25 * GIB), 1.64e12),
    "TPU7x": Chip(1153, int(94.75 * GIB), 3.7e12),  # A device is one of a chip's two cores.
    "GB200": Chip(2500, 184 * GIB, 8e12),
    "B200": Chip(2250, 179 * GIB, 7.7e12),
    "GH200 144G": Chip(989, 142 * GIB, 4.9e12),
    "GH200": Chip(989, 95 * GIB, 4e12),
    "H200 NVL": Chip(835, 140 * GIB, 4.8e12),
    "H200": Chip(989, 140 * GIB, 4.8e12),
    "H100 PCIe": Chip(756, _H100_BYTES, 2e12),
    "H100 NVL": Chip(835, 93 * GIB, 3.9e12),
    "H100": Chip(989, _H100_BYTES, 3.35e12),
    "A100 80GB PCIe": Chip(312, 80 * GIB, 1.935e12),
    "A100.*80GB": Chip(312, 80 * GIB, 2.039e12),
    "A100": Chip(312, 40 * GIB, 1.555e12),
    "A10": Chip(125, 22 * GIB, 0.6e12),
    "L40S": Chip(362, 45 * GIB, 0.864e12),
    "L4": Chip(121, 22 * GIB, 0.3e12),
    "RTX 5090$": Chip(209.5, 32 * GIB, 1.792e12),  # The laptops' and the Ti models differ.
    "RTX 4090$": Chip(165.2, 24 * GIB, 1.008e12),
    "RTX 3090$": Chip(71, 24 * GIB, 0.936e12),
}


def chip(device_kind: str) -> Chip | None:
    """Returns the published figures for one of JAX's device kinds, or None for an unknown one."""
    if "MIG" in device_kind.split():  # A part of a GPU, which carries the whole one's name.
        return None
    matches = (found for kind, found in _CHIPS.items() if re.search(rf"\b({kind})\b", device_kind))
    return next(matches, None)


def peak_tflops(device: jax.Device) -> float | None:
    """Returns the device's peak dense bfloat16 TFLOP/s, or None for an unknown kind."""
    return found.peak_tflops if (found := chip(device.device_kind)) else None


def memory_limit(devices: Sequence[jax.Device]) -> int | None:
    """Returns the bytes that XLA may use on each device, or None for an unknown kind."""
    device = devices[0]
    if device.platform == "cpu":
        local = sum(other.process_index == device.process_index for other in devices)
        return host_memory() // local
    if device.platform == jax.default_backend():
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    share = gpu_share() if device.platform == "gpu" else 1
    return int(found.memory * share) if (found := chip(device.device_kind)) else None


def host_memory() -> int:
    """Returns the bytes of this machine's memory, or of its container's if that has less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It says "max" if there is no limit.
            sizes.append(int(path.read_text()))
    return min(sizes)


def release_freed_memory() -> None:
    """Gives the system back the memory that glibc has kept for the next step, if it has."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error says that a host or a device ran out of memory."""
    return isinstance(error, MemoryError) or bool(
        re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
    )


def gpu_share() -> float:
    """Returns the fraction of a GPU's memory that JAX reserves."""
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return float(next(filter(None, map(os.environ.get, names)), 0.75))


def compile_only_devices(name: str, slices: int) -> list[jax.Device]:
    """Returns the devices of a topology such as v6e-256 or h100-8, to compile for.

    They cannot run anything, and no hardware or service is contacted.
    """
    own = topology.parse(name, slices)
    return _gpus(own.count, slices) if own.family == "h100" else _tpus(own, slices)


def has_compiler(family: str) -> bool:
    """Returns whether JAX's plugin for a family such as v6e or h100 is installed."""
    if family == "h100":
        return bool(accelerators.cuda_plugins())
    return bool(importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))


def _require_compiler(family: str, extra: str) -> None:
    if not has_compiler(family):
        raise UserError(
            f"compile_topology needs that hardware's compiler: run `pip install '.[{extra}]'` in "
            "the project's folder, or give `bazel run` the flag --config=compile"
        )


def _gpus(count: int, slices: int) -> list[jax.Device]:
    _require_compiler("h100", "cuda")
    # Slices, hosts in each, and GPUs in each of those. XLA makes every host a slice of its own.
    shape = f"{slices * -(-count // GPUS_IN_A_HOST)}x1x{min(count, GPUS_IN_A_HOST)}"
    limits = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=limits, topology=shape
    ).devices


def _tpus(own: Topology, slices: int) -> list[jax.Device]:
    _require_compiler(own.family, "tpu")
    # Without these, libtpu asks the cloud's metadata server, and locks out other processes.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.update(TPU_ACCELERATOR_TYPE=f"{own.family}-8", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    return topologies.get_topology_desc(
        f"{own.family}:{'x'.join(map(str, own.sides))}",
        "tpu",
        num_slices=slices,
        chips_per_host_bounds=(1, 1, 1) if max(own.sides) == 1 else (2, 2, 1),
        wrap=own.wraps,
    ).devices
