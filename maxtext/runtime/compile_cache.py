"""JAX's cache of compiled programs, kept from hanging or crashing a job on GPUs.

Only process 0 writes the cache. The processes of a GPU job share the work of autotuning as they
compile, and each waits for every other's share. So if process 0 finds a program that the others
cannot find, they wait for ever.
"""

import contextlib
import logging
import os
import secrets

import jax
from jax.experimental.compilation_cache import compilation_cache

from maxtext.io import storage
from maxtext.runtime import cluster

log = logging.getLogger(__name__)


def use(folder: str, platform: str) -> None:
    """Makes JAX keep its programs in `folder`, or nowhere if that is empty. All must call it."""
    path = storage.absolute(folder) if folder else None
    in_gpu_job = platform == "gpu" and jax.process_count() > 1
    if in_gpu_job:
        jax.config.update("jax_compilation_cache_dir", None)  # The check itself compiles.
        if not _is_shared(path) and path:
            log.warning(
                "The compilation cache is off, as not every process can see what process 0 writes "
                "to jax_cache_dir=%s. Name a shared folder or a bucket to start sooner",
                folder,
            )
            path = None
        if not _keys_are_alike() and path:
            log.warning(
                "The compilation cache is off, as the processes differ in XLA_FLAGS, or in where "
                "this package or JAX is installed, so they would not find the same programs"
            )
            path = None
        compilation_cache.reset_cache()
    # XLA keeps its own results of autotuning there too. It cannot open a bucket, and processes that
    # have read different results would divide the rest of the work differently.
    if in_gpu_job or (platform == "gpu" and path and storage.is_remote(path)):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_compilation_cache_dir", path)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _keys_are_alike() -> bool:
    """Returns whether the processes agree on what, besides the job, goes into a program's key.

    A GPU kernel holds the paths of its source files.
    """
    parts = (
        os.path.abspath(__file__),
        os.path.abspath(jax.__file__),
        os.environ.get("XLA_FLAGS", ""),
    )
    return not cluster.others_that_differ(parts)


def _is_shared(folder: str | None) -> bool:
    """Returns whether every process finds, in its own `folder`, a file that process 0 writes."""
    token, writes = secrets.randbits(32), bool(folder) and jax.process_index() == 0
    if writes:
        with contextlib.suppress(OSError):  # Then no process finds it.
            storage.write(f"{folder}/.shared_{token}", b"")
    mark, is_found = f"{folder}/.shared_{cluster.gather(token)[0, 0]}", False
    with contextlib.suppress(OSError):
        is_found = bool(folder) and storage.exists(mark)
    is_shared = cluster.gather(is_found).all()
    if writes:
        with contextlib.suppress(OSError):
            storage.remove(mark)
    return bool(is_shared)
