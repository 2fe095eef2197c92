"""What `doctor` finds without starting JAX: the system, the driver and the packages."""

import dataclasses
import importlib.metadata
import os
import platform
import re

from maxtext.commands.doctor.findings import Finding, Status
from maxtext.reporting import environment
from maxtext.runtime import accelerators

_ACCELERATOR_PACKAGES = re.compile(
    r"jax.cuda\d+.plugin|libtpu|nvidia.(cudnn|nccl|cublas|cuda.nvcc).*"
)


def versions() -> dict[str, str]:
    """Returns the versions of the main libraries, and of those that drive accelerators."""
    installed = importlib.metadata.distributions()
    drivers = {
        x.name: x.version for x in installed if _ACCELERATOR_PACKAGES.fullmatch(x.name or "")
    }
    return environment.versions() | dict(sorted(drivers.items()))


def describe() -> list[Finding]:
    """Returns the findings for this machine's system and its versions."""
    found, packages = accelerators.visible(), versions()
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    parts = [system, f"{os.cpu_count()} cores"]
    if found.gpus or found.gpus_on_bus:
        driver = f"NVIDIA driver {found.driver}" if found.driver else "no NVIDIA driver"
        parts.append(f"{found.gpus} GPU(s) visible, {driver}")
    if found.tpus:
        parts.append(f"{found.tpus} TPU {found.tpu_kind} chip(s)")
    figures = {"system": system, "cores": os.cpu_count(), **dataclasses.asdict(found)}
    figures["variables"] = environment.steering(os.environ)
    listed = ", ".join(f"{name} {version}" for name, version in packages.items())
    commit = {"commit": environment.source()["Commit"]}
    return [
        Finding("machine", Status.OK, ", ".join(parts), figures),
        Finding("versions", Status.OK, listed, packages | commit),
    ]
