"""What surrounds every call from Python, so that it leaves the user's process as it found it."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence

import jax
from jax.experimental.compilation_cache import compilation_cache

from maxtext.cli import execute
from maxtext.cli.commands import Command
from maxtext.errors import Stopped
from maxtext.io import user_code
from maxtext.jobs.definition import Invocation
from maxtext.reporting import console
from maxtext.runtime import xla_flags

# The settings of JAX that a command makes for the whole process.
_JAX_SETTINGS = (
    *("jax_platforms", "jax_use_shardy_partitioner", "jax_compilation_cache_dir"),
    *("jax_persistent_cache_min_compile_time_secs", "jax_persistent_cache_enable_xla_caches"),
)
# Those settings, the log and the devices are shared, so calls from several threads take turns.
_TURN = threading.RLock()


@contextlib.contextmanager
def call() -> Iterator[None]:
    """Wraps one call. It restores the process's settings, and raises the documented errors."""
    with _TURN, console.logging_restored(), _jax_settings_restored(), _orbax_without_tensorflow():
        try:
            yield
        except Stopped as stopped:
            if stopped.status == 128 + signal.SIGINT:  # `except Exception` must not swallow it.
                raise KeyboardInterrupt(f"the run was {stopped}") from None
            raise


@contextlib.contextmanager
def invoked(
    command: Command, arguments: Sequence[str], code: Sequence[user_code.UserCode]
) -> Iterator[Invocation]:
    """Yields a command's invocation, inside a `call`. `code` is as for `user_code.passed`."""
    with user_code.passed(code), execute.invoked(command, arguments, False) as invocation:
        xla_flags.check_started_backend(invocation.config.deterministic)
        yield invocation


@contextlib.contextmanager
def _jax_settings_restored() -> Iterator[None]:
    before = {name: value for name, value in jax.config.values.items() if name in _JAX_SETTINGS}
    compilation_cache.reset_cache()  # JAX would keep to the first folder that it was given.
    try:
        yield
    finally:
        for name, value in before.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def _orbax_without_tensorflow() -> Iterator[None]:
    """Keeps Orbax's paths from going through TensorFlow where that is installed."""
    was_set = "EPATH_USE_TF" in os.environ
    os.environ.setdefault("EPATH_USE_TF", "0")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("EPATH_USE_TF", None)
