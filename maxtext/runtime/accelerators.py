"""Finds this machine's GPUs and TPUs from /dev, /proc and /sys.

Nothing here opens a device or starts JAX's backend. So it can be called before JAX starts, and it
also sees hardware that JAX has failed to use.
"""

import dataclasses
import importlib.util
import itertools
import os
import re
from pathlib import Path

from maxtext import _compat

OLDEST_DRIVERS = {13: 580, 12: 525}  # By the major version of CUDA.
_ROOT = Path("/")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"  # NVIDIA also makes the bridges and the sound chips on the same bus.
_CONTAINER_FILES = ".dockerenv", "run/.containerenv", ".singularity.d"
_SLURM_GPU_VARIABLES = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"


@dataclasses.dataclass(frozen=True)
class Accelerators:
    """What this process can see."""

    gpus: int = 0  # NVIDIA GPUs that it may open, and that CUDA_VISIBLE_DEVICES leaves it.
    gpus_on_bus: int = 0  # All of the machine's, also those of other jobs or without a driver.
    driver: str | None = None  # The version of NVIDIA's driver, such as 580.65.06, if it is loaded.
    tpus: int = 0  # Chips.
    tpu_kind: str = ""  # As in v6e.


def visible() -> Accelerators:
    """Returns the accelerators that this process can see, and the version of NVIDIA's driver."""
    version = re.search(r"\b\d+\.\d+(\.\d+)?\b", _read(_ROOT / "proc/driver/nvidia/version"))
    driver = version[0] if version else None
    return Accelerators(_usable_gpus(), _gpus_on_bus(), driver, *_compat.tpu_chips())


def cuda_plugins() -> list[int]:
    """Returns the major version of CUDA for each of JAX's plugins that is installed."""
    return [cuda for cuda in OLDEST_DRIVERS if importlib.util.find_spec(f"jax_cuda{cuda}_plugin")]


def in_container() -> bool:
    """Returns whether this is a container, which sees its host's bus, but only its own devices."""
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return in_pod or any((_ROOT / name).exists() for name in _CONTAINER_FILES)


def is_given_no_gpu() -> bool:
    """Returns whether CUDA_VISIBLE_DEVICES hides all GPUs, or this is a Slurm job without any."""
    if (listed := _listed_gpus()) is not None:
        return not listed
    return "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, _SLURM_GPU_VARIABLES))


def _usable_gpus() -> int:
    # A cgroup leaves the files of other jobs' GPUs in place, and denies access to them.
    files = list(_ROOT.glob("dev/nvidia[0-9]*"))
    count = sum(os.access(file, os.R_OK | os.W_OK) for file in files)
    if not files and (_ROOT / "dev/dxg").exists():  # WSL has one file for any number of GPUs.
        count = int((_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists())
    elif not files and not in_container():  # The driver may make the files only at its first use.
        count = len(list(_ROOT.glob("proc/driver/nvidia/gpus/*")))
    if (listed := _listed_gpus()) is None or not count:
        return count
    return len(list(itertools.takewhile(lambda x: not x.isdecimal() or int(x) < count, listed)))


def _listed_gpus() -> list[str] | None:
    """Returns CUDA_VISIBLE_DEVICES as CUDA reads it: up to the first entry that names no GPU."""
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = map(str.strip, text.split(","))
    return list(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries))


def _gpus_on_bus() -> int:
    return sum(
        _read(device / "vendor") == _NVIDIA_VENDOR
        and _read(device / "class").startswith(_DISPLAY_CLASS)
        and (device / "driver").resolve().name != "vfio-pci"  # That one is a virtual machine's.
        for device in _ROOT.glob("sys/bus/pci/devices/*")
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
