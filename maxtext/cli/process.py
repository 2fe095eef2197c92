"""Process-wide settings. Only the command line applies them; importing the package never does."""

import ctypes
import gc
import importlib.util
import logging
import os
import platform
import sys
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def tune() -> None:
    """Sets up Python for a command. Call it before JAX is imported."""
    # Importing JAX and tracing make a million objects that stay. Looking through them for garbage
    # again and again would add a tenth to the start-up.
    gc.set_threshold(200_000)
    # Orbax's paths would otherwise go through TensorFlow wherever that is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")


def hide_echoes_of_failures() -> None:
    """Keeps Orbax and TensorStore from repeating, with tracebacks, a failure that they also raise.

    Each of Orbax's threads logs a failed read or write. TensorStore then prints an error for every
    other request that ends after Orbax has stopped waiting for it, and so does Python for each read
    that Orbax has abandoned, whenever that is collected.
    """
    logging.getLogger("absl").addFilter(lambda record: "/orbax/" not in record.pathname)
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    print_traceback = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)  # A coroutine has one.
        is_abandoned = code is not None and "/orbax/" in code.co_filename
        if not is_abandoned and str(unraisable.exc_value) != "Event loop is closed":
            print_traceback(unraisable)

    sys.unraisablehook = hook


def will_use_cpu(hardware: str) -> bool:
    """Returns whether JAX is told to use the CPU, or has no accelerator's plugin to prefer.

    Asking JAX itself would start its backend, which must wait until the processes have connected.
    """
    if asked := hardware or os.environ.get("JAX_PLATFORMS"):
        return asked == "cpu"
    return not any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"]))


def keep_freed_memory() -> None:
    """Makes malloc reuse freed memory, which speeds up a CPU's steps. Call it before JAX starts.

    XLA allocates a step's buffers anew each time. glibc would map and unmap them, and the kernel
    would fault in and zero every page again.
    """
    import jax

    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    # Only the main thread's arena can grow past 64 MB. The loop waits for each step anyway.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
