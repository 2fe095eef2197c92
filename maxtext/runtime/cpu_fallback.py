"""Refuses to run on the CPU of a machine whose accelerator JAX has failed to use.

JAX only logs that and goes on, and the job would spend its allocation a thousand times too slowly.
"""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

import jax

from maxtext.errors import UserError
from maxtext.runtime import accelerators, hardware
from maxtext.runtime.accelerators import OLDEST_DRIVERS, Accelerators

_EXTRAS = {13: "cuda", 12: "cuda12"}
log = logging.getLogger(__name__)


@contextlib.contextmanager
def refused(cpu_is_enough: bool = False) -> Iterator[None]:
    """Wraps the start of JAX's backend. Raises UserError if it falls back to the CPU.

    If the CPU is enough for the command, that is only a warning.
    """
    asked = jax.config.jax_platforms or ""
    with _held_back_errors() as failures:
        try:
            yield
            platform = jax.default_backend()
        except RuntimeError as error:
            if not str(error).startswith("Unable to initialize backend"):
                raise
            raise UserError(_diagnosis([*failures, error]) or _in_one_line(error)) from None
        except AssertionError:  # JAX skips CUDA where it sees no GPU, and is left with nothing.
            if asked != "cuda" or accelerators.visible().gpus:
                raise
            absent = "JAX_PLATFORMS=cuda, but this process sees no GPU; give it one, or unset that"
            raise UserError(_diagnosis(failures) or absent) from None
    if platform == "cpu" and not asked.startswith("cpu"):
        message = _diagnosis(failures)
        if message and not cpu_is_enough:
            raise UserError(message)
        if message:
            log.warning("Running on the CPU, although %s", message.partition(". ")[0])
        elif accelerators.visible().gpus_on_bus:
            log.warning("Running on the CPU, as this job was given none of the machine's GPUs")
    for failure in failures:
        log.info("One of JAX's plugins did not start: %s", _in_one_line(failure))


@contextlib.contextmanager
def _held_back_errors() -> Iterator[list[BaseException]]:
    """Collects the errors of JAX's plugins, which it would log with their tracebacks."""
    logger, failures = logging.getLogger("jax._src.xla_bridge"), []

    def passes(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            failures.append(record.exc_info[1])
        return not record.exc_info

    logger.addFilter(passes)
    try:
        yield failures
    finally:
        logger.removeFilter(passes)


def _diagnosis(failures: list[BaseException]) -> str | None:
    """Returns why JAX cannot use the accelerator and what to do, or None if it has none to use."""
    found = accelerators.visible()
    said = f"JAX says: {_in_one_line(failures[0])}" if failures else "JAX does not say why"
    if found.tpus and hardware.has_compiler(found.tpu_kind):
        problem = f"a TPU, but libtpu did not start. {said}"
    elif found.tpus:
        problem = f"a TPU, but JAX's plugin for it is missing. {_to_install('tpu')}"
    elif accelerators.is_given_no_gpu():
        return None
    elif found.gpus:
        problem = f"an NVIDIA GPU, but {_problem_of_gpu(found, said)}"
    elif found.gpus_on_bus and not found.driver and not accelerators.in_container():
        problem = (
            "an NVIDIA GPU, but its driver is not loaded. Install NVIDIA's driver, "
            f"{max(OLDEST_DRIVERS.values())} or later, and see that `nvidia-smi` lists the GPU"
        )
    else:
        return None
    if target := _bazel_target():
        on_cpu = f"type `JAX_PLATFORMS=cpu ./bazelw run {target}`, with the same arguments"
    else:
        on_cpu = "set the variable JAX_PLATFORMS=cpu, or add hardware=cpu"
    return f"this machine has {problem}. To run on the CPU, {on_cpu}"


def _problem_of_gpu(found: Accelerators, said: str) -> str:
    plugins = accelerators.cuda_plugins()
    major = int(found.driver.partition(".")[0]) if found.driver else sys.maxsize  # As under WSL.
    fitting = [cuda for cuda, oldest in OLDEST_DRIVERS.items() if major >= oldest]
    if not fitting:
        oldest = min(OLDEST_DRIVERS.values())
        return f"its driver, {found.driver}, is too old for JAX. Install {oldest} or later"
    if not plugins:
        return f"JAX's plugin for it is missing. {_to_install(_EXTRAS[fitting[0]])}"
    if (cuda := plugins[0]) not in fitting:
        return (
            f"its driver, {found.driver}, is older than the {OLDEST_DRIVERS[cuda]} that CUDA "
            f"{cuda} needs. Update the driver, or use CUDA {fitting[0]}: run `pip uninstall "
            f"jax-cuda{cuda}-plugin jax-cuda{cuda}-pjrt`, then `pip install "
            f"'.[{_EXTRAS[fitting[0]]}]'` in the project's folder"
        )
    return f"JAX's plugin for CUDA {cuda} did not start. {said}"


def _to_install(extra: str) -> str:
    target, config = _bazel_target(), {"cuda": "gpu", "tpu": "tpu"}.get(extra)
    if target and config:
        return f"Type `./bazelw run --config={config} {target}`, with the same arguments"
    return f"Run `pip install '.[{extra}]'` in the project's folder" + (
        ", and use its command `maxtext`: Bazel has only CUDA 13" if target else ""
    )


def _bazel_target() -> str | None:
    """Returns the target that `bazel run` has started, if it has."""
    match = re.search(r"/bin/((?:(?!bin/)[^/]+/)*)([^/]+)\.runfiles/", sys.argv[0])
    is_run = match and "BUILD_WORKSPACE_DIRECTORY" in os.environ
    return f"//{match[1].rstrip('/')}:{match[2]}" if match and is_run else None


def _in_one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")
