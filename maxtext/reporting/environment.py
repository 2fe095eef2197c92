"""What a run was made with."""

import importlib.metadata
import platform
import socket
from typing import Any

import maxtext

_PACKAGES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"


def versions() -> dict[str, str]:
    own = {"maxtext": maxtext.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _PACKAGES}


def devices() -> dict[str, Any]:
    """Starts JAX."""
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
