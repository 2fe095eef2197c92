"""Tells Nsight Systems which steps to capture, through the profiler calls of the CUDA runtime."""

import ctypes
import logging
import os
import sys

import jax

from maxtext.errors import UserError

_NAMES = "libcudart.so.13", "libcudart.so.12", "libcudart.so"
_IN_WHEELS = "nvidia/cu13/lib/libcudart.so.13", "nvidia/cuda_runtime/lib/libcudart.so.12"
_COMMAND = "nsys profile --capture-range=cudaProfilerApi --capture-range-end=stop"
log = logging.getLogger(__name__)


def open_runtime(device: jax.Device) -> ctypes.CDLL:
    """Returns the first CUDA runtime that works with the driver, set to one of this process's GPUs.

    Raises:
      UserError: if the device is not a GPU, or there is no such library.
    """
    if device.platform != "gpu":
        raise UserError(
            f"profiler=nsys needs an NVIDIA GPU, and this run is on a {device.platform.upper()}; "
            "use profiler=xplane, or remove the key"
        )
    causes = []
    for path in _candidates():
        try:
            runtime = ctypes.CDLL(path)
        except OSError as error:
            if os.path.isabs(path):
                causes.append(f"; {error}")
            continue
        # Otherwise the profiler's calls would open the first GPU, which may be another process's.
        if not (status := runtime.cudaSetDevice(device.local_hardware_id or 0)):
            return runtime
        causes.append(f"; {path} gave CUDA error {status}")
    raise UserError(
        f"profiler=nsys found no CUDA runtime (libcudart) that works{''.join(causes)}. Run "
        "`pip install '.[cuda]'` in the project's folder, or set CUDA_HOME to a CUDA toolkit"
    )


def _candidates() -> list[str]:
    """Returns the libraries of pip's wheels, then names for the system's loader, then toolkits'."""
    wheels = [os.path.abspath(f"{folder or '.'}/{x}") for folder in sys.path for x in _IN_WHEELS]
    roots = filter(None, [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda"])
    toolkits = [os.path.abspath(f"{root}/lib64/{name}") for root in roots for name in _NAMES]
    paths = [*filter(os.path.exists, wheels), *_NAMES, *filter(os.path.exists, toolkits)]
    return list(dict.fromkeys(paths))


class CudaProfiler:
    """Keeps CUDA's profiler on during a range of steps."""

    def __init__(self, runtime: ctypes.CDLL, steps: range) -> None:
        self._runtime, self._steps, self._is_on = runtime, steps, False

    def before_step(self, step: int) -> None:
        """Starts the capture before the range's first step, and ends it after its last."""
        if step == self._steps.start:
            self._is_on = self._call("cudaProfilerStart")
        elif step == self._steps.stop:
            self.close()

    def close(self) -> None:
        """Ends the capture, if one is running."""
        was_on, self._is_on = self._is_on, False
        if was_on and self._call("cudaProfilerStop"):
            log.info("Marked the profiled steps. They are recorded only under `%s`", _COMMAND)

    def _call(self, name: str) -> bool:
        if status := getattr(self._runtime, name)():
            log.warning("%s gave CUDA error %d, so nsys may have no profile", name, status)
        return not status
