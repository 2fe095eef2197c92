"""Describes the software and the hardware of a run."""

import importlib.metadata
import platform
import re
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maxtext

_PACKAGES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"
_STEERING = re.compile(r"(JAX|XLA|LIBTPU|TPU|CUDA|NCCL|OMP)_")
_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|_KEY", re.IGNORECASE)


def versions() -> dict[str, str]:
    """Returns the versions of this package, Python and the main libraries, by name."""
    own = {"maxtext": maxtext.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _PACKAGES}


def is_secret(variable: str) -> bool:
    """Returns whether an environment variable's name says that its value must not be shown."""
    return bool(_SECRET.search(variable))


def steering(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables by which users steer JAX, its compiler and the accelerators."""
    names = (name for name in sorted(variables) if _STEERING.match(name) and not is_secret(name))
    return {name: variables[name] for name in names}


def source() -> dict[str, str]:
    """Returns the git branch and commit of this code, or a note that it is not a checkout."""
    here = Path(maxtext.__file__).resolve()

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(here.parent), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        git("ls-files", "--error-unmatch", here.name)  # An environment may lie in another checkout.
        return {
            "Branch": git("branch", "--show-current") or "none",
            "Commit": git("describe", "--always", "--abbrev=12", "--dirty", "--exclude=*"),
        }
    except (OSError, subprocess.CalledProcessError):
        return dict.fromkeys(["Branch", "Commit"], "none: an installed package")


def devices() -> dict[str, Any]:
    """Returns a description of the devices and of this host. It initialises JAX's backend."""
    import jax

    first = jax.devices()[0]
    return {
        "count": jax.device_count(),
        "kind": first.device_kind,
        "platform": first.platform,
        "processes": jax.process_count(),
        "host": socket.gethostname(),
        "system": f"{platform.system()} {platform.machine()}",
    }
