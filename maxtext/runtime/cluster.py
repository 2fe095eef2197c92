"""This process's place among those of the job, and its ties to the others."""

import contextlib
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxtext import _compat, errors
from maxtext.errors import RunError, Stopped, UserError
from maxtext.io import streams
from maxtext.runtime import launchers, rendezvous
from maxtext.runtime.connection import Connection
from maxtext.runtime.gpu_sharing import compare_views, local_device_ids
from maxtext.runtime.launchers import Place
from maxtext.runtime.peers import Peers
from maxtext.runtime.watchdog import RESTART_UNDER_XPK, SILENCE_SECONDS, Watchdog

_JOB_NAMES = "MAXTEXT_JOB_ID", "SLURM_JOB_ID"
_STALL_SECONDS = 1800

_watchdog: Watchdog | None = None  # One for the process, as JAX's own connection is.
_is_alone = False


def place() -> Place:
    """Returns this process's place, from the environment alone: nothing is contacted."""
    return Place() if _is_alone else launchers.place()


def locate(timeout_seconds: int) -> tuple[Place, str]:
    """Returns this process's place and the coordinator's address, from the variables or JAX."""
    here = place()
    address = launchers.coordinator(here)
    if _needs_metadata(here):
        here, address = _ask_metadata_server(address, timeout_seconds)
    elif here.count > 1 and here.launcher in ("ompi", "slurm") and not address:
        # Open MPI 5 tells it only to mpi4py.
        with contextlib.suppress(ImportError, KeyError, RuntimeError):
            address = _compat.detect_cluster(None, here.launcher, timeout_seconds)[0] or ""
    if here.count > 1 and not re.fullmatch(r".+:([1-5]?\d{1,4}|6[0-5]\d{3})", address):
        raise UserError(
            f"these {here.count} processes need JAX_COORDINATOR_ADDRESS=HOST:PORT of process 0"
            + (f", not {address!r}" if address else "")
            + ". JAX_COORDINATOR_IP and JAX_COORDINATOR_PORT may give its two parts"
        )
    return here, address


def _needs_metadata(here: Place) -> bool:
    """Returns whether this is a TPU host that only the cloud's metadata server can place."""
    if here.launcher == "tpu":  # The variables name its slice's hosts, and maybe no other slice.
        is_placed = here.count == 1 or "MEGASCALE_NUM_SLICES" in os.environ
    else:
        is_placed = here.count > 1
    return not (is_placed or "TPU_SKIP_MDS_QUERY" in os.environ) and _compat.tpu_chips()[0] > 0


def _ask_metadata_server(address: str, timeout_seconds: int) -> tuple[Place, str]:
    try:
        found, count, index = _compat.detect_cluster(address or None, None, timeout_seconds)
    except (OSError, RuntimeError, ValueError) as error:  # The errors of `requests` are OSErrors.
        raise UserError(
            "the cloud's metadata server did not say whether this TPU host is part of a pod "
            f"({type(error).__name__}). Set TPU_SKIP_MDS_QUERY=1; and in a pod, also "
            "TPU_WORKER_HOSTNAMES and TPU_WORKER_ID"
        ) from None
    return (Place(index, count, "tpu") if count and index is not None else Place()), found or ""


def meet(
    here: Place, address: str, timeout_seconds: int, facts: dict[str, str]
) -> dict[int, Connection]:
    """Returns the connections of the rendezvous, once all have come with the same `facts`."""
    host, _, port = address.rpartition(":")
    job = next(filter(None, map(os.environ.get, _JOB_NAMES)), "")
    me = rendezvous.Member(here.index, here.count, job, facts, timeout_seconds)
    return rendezvous.join(me, host.strip("[]"), int(port))


def connect(timeout_seconds: int, stall_seconds: int, facts: dict[str, str], alone: bool) -> None:
    """Joins the other processes, if there are any. All must have the same `facts`."""
    import jax

    global _watchdog
    # JAX connects only once. After an earlier call from Python, its own heartbeats keep watch.
    is_settled = alone or jax.distributed.is_initialized()
    here, address = (Place(), "") if is_settled else locate(timeout_seconds)
    if here.count == 1:
        _watchdog = Watchdog(0, {}, max(0, stall_seconds))
        return
    if _compat.has_started_backend():
        raise UserError(
            f"these {here.count} processes cannot connect, as JAX has already started in this one. "
            "Make no arrays and ask for no devices before the job starts, or call "
            "jax.distributed.initialize() first"
        )
    host = address.rpartition(":")[0]
    try:
        connections = meet(here, address, timeout_seconds, facts)
    except RunError as missing:  # Another host is late or gone, which a restart may mend.
        if not launchers.is_xpk():
            raise
        errors.say(str(missing))
        sys.exit(RESTART_UNDER_XPK)
    views_differ = None
    if here.launcher == "ompi":
        views_differ = compare_views(Peers(here, address, connections, timeout_seconds))
    _watchdog = Watchdog(
        here.index, connections, _STALL_SECONDS if stall_seconds < 0 else stall_seconds
    )
    gpus = None if jax.config.jax_platforms == "cpu" else local_device_ids(views_differ)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        address,
        here.count,
        here.index,
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        initialization_timeout=max(60, timeout_seconds),
        heartbeat_timeout_seconds=2 * SILENCE_SECONDS,  # Ours must come first, as it has the name.
        coordinator_bind_address=address if rendezvous.is_loopback(host.strip("[]")) else None,
    )
    if jax.default_backend() == "cpu":
        _silence_gloo()


def _silence_gloo() -> None:
    """Sends what Gloo writes to standard output, a line for each group of processes, nowhere."""
    sys.stdout.flush()
    streams.print_to(os.dup(1))
    streams.discard(1)


@contextlib.contextmanager
def supervised(alone: bool = False) -> Iterator[None]:
    """Wraps a whole command. If it fails after `connect`, the other processes are told.

    With `alone`, it is the only process, whatever the environment says.
    """
    global _watchdog, _is_alone
    outer = _watchdog, _is_alone  # A hook of a run may itself call the Python API.
    _watchdog, _is_alone = None, alone
    try:
        yield
    except BaseException as error:
        if _watchdog and _watchdog.has_others and not isinstance(error, Stopped):
            _watchdog.fail(error)
        raise
    finally:
        if _watchdog:
            _watchdog.finish()
        _watchdog, _is_alone = outer


def heartbeat(doing: str) -> None:
    """Tells the watchdog that this process is not stuck, and what it is doing."""
    if _watchdog:
        _watchdog.advance(doing)


def gather(*numbers: int) -> Any:
    """Returns every process's numbers, [processes, numbers], each below 2^32. All must call it."""
    import jax
    from jax.experimental import multihost_utils

    own = np.array(numbers, np.uint32)
    if jax.process_count() == 1:
        return own[None]
    with jax.set_mesh(None):  # It makes a mesh of its own.
        return multihost_utils.process_allgather(own)


def broadcast(content: bytes) -> bytes:
    """Returns process 0's bytes in every process. All must call it."""
    import jax
    from jax.experimental import multihost_utils

    if jax.process_count() == 1:
        return content
    size = int(gather(len(content))[0, 0])
    room = 1 << max(12, size.bit_length())  # Each size is compiled.
    padded = np.frombuffer(content[:size].ljust(room, b"\0"), np.uint32)
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint32).tobytes()[:size]


def others_that_differ(value: object) -> list[int]:
    """Returns the processes whose value has another `repr` than process 0's. All must call it."""
    digests = gather(zlib.crc32(ascii(value).encode()))[:, 0]
    return [rank for rank, digest in enumerate(digests) if digest != digests[0]]


def barrier() -> None:
    """Waits until every process has called it."""
    gather(0)
