"""Compiles a step ahead of time into compiled_trainstep_file, and loads it in a later run.

JAX's compilation cache does the serialising and the loading: for this one program, the file stands
in for the cache. A run still traces and lowers its step. It takes the stored program only if the
lowered text, the options, the versions and the devices all match, so it cannot run the wrong one.

JAX's own cache key must match too, unless the step was compiled for devices that were absent (see
compile_topology). That key includes the client's version string and its view of the topology, and
those of a compile-only client may differ from a real one's.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

import maxtext
from maxtext import _compat
from maxtext.errors import RunError, shorten
from maxtext.runtime import cluster
from maxtext.runtime.compiler_options import Options
from maxtext.runtime.connection import listed
from maxtext.runtime.step_file import StepFile

_PROGRAM = "the program"
_KEYS_SHOWN = 6
# JAX adds it on a machine with TPUs, and so not where a plan for absent ones is made.
_ADDED_BY_JAX = "--xla_tpu_use_enhanced_launch_barrier=true"
_NOT_FOR_ABSENT_GPUS = (
    "it was planned for absent GPUs, for which XLA cannot time its kernels, so it holds no program"
)
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Step:
    """A step that is yet to be compiled.

    Attributes:
      lower: returns it, traced afresh at each call.
      options: for its compiler.
      mesh: its devices.
      config: the job's keys, to explain a mismatch.
    """

    lower: Callable[[], jax.stages.Lowered]
    options: Options
    mesh: Mesh
    config: Mapping[str, Any]


def compile_into(path: str, step: Step) -> jax.stages.Compiled:
    """Compiles the step, and writes it to a file. Every process must call it."""
    lowered, entry = _lower_without_source_lines(step), _Entry()
    platform = step.mesh.devices.flat[0].platform
    is_absent = platform != jax.default_backend()
    if is_absent and platform == "gpu":
        compiled = lowered.compile(dict(step.options))
        log.warning(
            f"A run will accept {path}, and still compile its step: {_NOT_FOR_ABSENT_GPUS}. To "
            "store one, plan on the run's own GPUs, without compile_topology"
        )
    else:
        with _as_the_cache(entry):
            compiled = lowered.compile(dict(step.options))
        if jax.process_index() == 0 and not entry.program:
            raise RunError(f"JAX cannot store this step; remove compiled_trainstep_file={path}")
    if jax.process_index() == 0:
        key = "" if is_absent else entry.key
        StepFile(path, _facts(step, lowered), dict(step.config), key, entry.program).write()
        log.info("Wrote %s", path)
    return compiled


def load(file: StepFile, step: Step) -> jax.stages.Compiled | None:
    """Returns the file's program if it is this step; else warns, and returns None.

    Every process must call it, and all get a program or none do: GPUs compile together.
    """
    compiled, cause = None, ""
    try:
        compiled = _load(file, step)
    except _Mismatch as mismatch:
        cause = str(mismatch)
    failed = [rank for rank, (has,) in enumerate(cluster.gather(bool(compiled))) if not has]
    if not failed:
        log.info("Took the compiled step from %s", file.path)
        return compiled
    cause = cause or f"it does not match in {listed(failed)}"
    log.warning(
        f"compiled_trainstep_file={file.path} is not used, and the step is compiled now, as {cause}"
        ". To skip that, write the file again with `maxtext plan` and this run's arguments, on its "
        "devices"
    )
    return None


class _Mismatch(Exception):
    """The file's program is not for this run. The message says why."""


def _load(file: StepFile, step: Step) -> jax.stages.Compiled:
    if not file.program:
        raise _Mismatch(_NOT_FOR_ABSENT_GPUS)
    lowered = _lower_without_source_lines(step)
    if (facts := _facts(step, lowered)) != file.facts:
        raise _Mismatch(_explain(file, facts, step.config))
    # On CPUs each process has a key of its own, and the file has that of process 0.
    has_own_key = jax.process_index() > 0 and jax.default_backend() == "cpu"
    entry = _Entry("" if has_own_key else file.cache_key, file.program)
    try:
        with _as_the_cache(entry):
            compiled = lowered.compile(dict(step.options))
    except _Mismatch:
        raise
    except Exception as error:  # The runtimes and the decompressors share no class.
        raise _Mismatch(f"its program does not load here ({str(error)[:200]})") from None
    if not entry.was_read:
        raise _Mismatch("JAX has no compilation cache for these devices")
    return compiled


@dataclasses.dataclass
class _Entry:
    """A compilation cache that holds one program. If `key` is empty, it matches any key."""

    key: str = ""
    program: bytes = b""
    was_read: bool = False

    def get(self, key: str) -> bytes | None:
        """Returns the program, if any. A wrong key raises, before JAX starts to compile."""
        if self.key not in ("", key):
            raise _Mismatch("the machine, its drivers or JAX's settings differ from the plan's")
        self.was_read = True
        return self.program or None

    def put(self, key: str, program: bytes) -> None:
        """Keeps the program that JAX has compiled."""
        self.key, self.program = key, program


@contextlib.contextmanager
def _as_the_cache(entry: _Entry) -> Iterator[None]:
    """Makes JAX use the entry as its cache. No other thread may compile meanwhile."""
    settings = _settings(
        jax_enable_compilation_cache=True,
        jax_raise_persistent_cache_errors=True,
        jax_persistent_cache_min_compile_time_secs=0,
        jax_persistent_cache_min_entry_size_bytes=-1,
        jax_persistent_cache_enable_xla_caches="none",  # In JAX 0.10 their folder is in the key.
    )
    with settings, _compat.compilation_cache_replaced(entry):
        yield


def _lower_without_source_lines(step: Step) -> jax.stages.Lowered:
    """Lowers the step without source locations.

    A kernel would otherwise hold the paths of its source files, which may differ between the
    machine that compiles the step and the one that runs it.
    """
    with _settings(jax_traceback_in_locations_limit=0):
        return step.lower()


@contextlib.contextmanager
def _settings(**values: Any) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for name, value in values.items():
            restore.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield


def _facts(step: Step, lowered: jax.stages.Lowered) -> dict[str, str]:
    """Returns all that the compiled program depends on, under names that suit a message."""
    devices = list(step.mesh.devices.flat)
    facts = {
        "the devices": f"{len(devices)} x {devices[0].device_kind}",
        "the devices' order": _digest(repr(list(map(_place, devices)))),
        "the processor": _instruction_sets() if devices[0].platform == "cpu" else "",
        "maxtext": maxtext.__version__,
        "jax": jax.__version__,
        "jaxlib": _version("jaxlib"),
        "compile_xla_flags": " ".join(f"--{k}={v}" for k, v in sorted(step.options.items())),
        "XLA_FLAGS": _flags("XLA_FLAGS"),
        _PROGRAM: _digest(lowered.as_text()),
    }
    if devices[0].platform == "tpu":
        facts["libtpu"] = os.environ.get("TPU_LIBRARY_PATH") or _version("libtpu")
        facts["LIBTPU_INIT_ARGS"] = _flags("LIBTPU_INIT_ARGS")
    return facts


def _instruction_sets() -> str:
    """Returns this CPU's architecture, with a digest of its features where Linux lists them."""
    features = []
    with contextlib.suppress(OSError):
        features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())
    return f"{os.uname().machine} {_digest(''.join(features[:1]))[:8]}"


def _place(device: jax.Device) -> list[int]:
    """Returns a device's number, and for a TPU its place in the slices."""
    if device.platform != "tpu":
        return [device.id]
    return [device.id, getattr(device, "slice_index", 0), *device.coords, device.core_on_chip]


def _flags(variable: str) -> str:
    """Returns the variable's flags, sorted by name.

    The sort is stable, because the last value of a repeated flag is the one that counts.
    """
    flags = [flag for flag in os.environ.get(variable, "").split() if flag != _ADDED_BY_JAX]
    return " ".join(sorted(flags, key=lambda flag: flag.partition("=")[0]))


def _version(package: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return "unknown"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _explain(file: StepFile, facts: dict[str, str], config: Mapping[str, Any]) -> str:
    """Returns the first fact that differs, as the later ones may only follow from it."""
    old = file.facts
    name = next(name for name in facts | old if old.get(name) != facts.get(name))
    if name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):
        flags = set(old.get(name, "").split()) ^ set(facts.get(name, "").split())
        return f"the plan's {name} and this run's differ in {shorten(' '.join(sorted(flags)), 300)}"
    if name not in (_PROGRAM, "the devices' order"):
        return f"for {name} the plan had {old.get(name)!r}, and this run has {facts.get(name)!r}"
    changes = [
        f"{key} was {shorten(file.config[key])} and is {shorten(value)}"
        for key, value in config.items()
        if file.config.get(key, value) != value
    ]
    keys = f" ({'; '.join(changes[:_KEYS_SHOWN])})" if changes else ", though the keys agree"
    return f"{name} is not the plan's{keys}"
