"""This process's place among those of the job, and its ties to the others."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxtext import _compat
from maxtext.errors import Stopped, UserError
from maxtext.io import streams
from maxtext.runtime import rendezvous
from maxtext.runtime.watchdog import SILENCE_SECONDS, Watchdog

MAX_PROCESSES = 2**16
# JAX's name for a launcher, and the variables with a process's index and their number.
_LAUNCHERS = (
    ("", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    ("ompi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANKS = {"ompi": "OMPI_COMM_WORLD_LOCAL_RANK", "slurm": "SLURM_LOCALID"}
_JOB_NAMES = "MAXTEXT_JOB_ID", "SLURM_JOB_ID"
_STALL_SECONDS = 1800

_watchdog: Watchdog | None = None  # One for the process, as JAX's own connection is.


@dataclasses.dataclass(frozen=True)
class Place:
    """A process's index, the number of processes, and JAX's name for what launched them."""

    index: int = 0
    count: int = 1
    launcher: str = dataclasses.field(default="", compare=False)


def place() -> Place:
    """Returns this process's place, from the environment alone: nothing is contacted."""
    for launcher, index_name, count_name in _LAUNCHERS:
        if count_name not in os.environ:
            continue
        if not launcher and index_name not in os.environ and "JOB_COMPLETION_INDEX" in os.environ:
            index_name = "JOB_COMPLETION_INDEX"  # Kubernetes sets it in each pod of a JobSet's job.
        index, count = os.environ.get(index_name, ""), os.environ[count_name]
        if not (
            index.isdecimal() and count.isdecimal() and int(index) < int(count) <= MAX_PROCESSES
        ):
            raise UserError(
                f"{index_name}={index} and {count_name}={count} do not place this process: both "
                f"must be whole numbers up to {MAX_PROCESSES:,}, the first less than the second"
            )
        return Place(int(index), int(count), launcher)
    hosts = os.environ.get("TPU_WORKER_HOSTNAMES", "").count(",") + 1
    return Place(int(os.environ.get("TPU_WORKER_ID", "0")), hosts, "tpu") if hosts > 1 else Place()


def _locate(timeout_seconds: int) -> tuple[Place, str]:
    """Returns this process's place and the coordinator's address, from the variables or JAX."""
    here, address = place(), os.environ.get("JAX_COORDINATOR_ADDRESS", "")
    # The hosts of a TPU pod learn of each other from its metadata, not from variables.
    on_tpu = here.launcher == "tpu" or (here.count == 1 and _compat.has_tpu_chips())
    if on_tpu or (here.count > 1 and here.launcher and not address):
        launcher = None if on_tpu else here.launcher
        try:
            found, count, index = _compat.detect_cluster(address or None, launcher, timeout_seconds)
            address = found or ""
            here = Place(index, count, here.launcher) if count and index is not None else here
        except (ImportError, KeyError, RuntimeError):  # Open MPI 5 tells it only to mpi4py.
            address = ""
    if here.count > 1 and not re.fullmatch(r".+:([1-5]?\d{1,4}|6[0-5]\d{3})", address):
        raise UserError(
            f"these {here.count} processes need JAX_COORDINATOR_ADDRESS=HOST:PORT of process 0"
            + (f", not {address!r}" if address else "")
        )
    return here, address


def connect(timeout_seconds: int, stall_seconds: int, facts: dict[str, str], alone: bool) -> None:
    """Joins the other processes, if there are any. All must have the same `facts`."""
    import jax

    global _watchdog
    here, address = (Place(), "") if alone else _locate(timeout_seconds)
    if here.count == 1:
        _watchdog = Watchdog(0, {}, max(0, stall_seconds))
        return
    host, _, port = address.rpartition(":")
    job = next(filter(None, map(os.environ.get, _JOB_NAMES)), "")
    me = rendezvous.Member(here.index, here.count, job, facts, timeout_seconds)
    connections = rendezvous.join(me, host.strip("[]"), int(port))
    _watchdog = Watchdog(
        here.index, connections, _STALL_SECONDS if stall_seconds < 0 else stall_seconds
    )
    local = os.environ.get(_LOCAL_RANKS.get(here.launcher, ""))
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        address,
        here.count,
        here.index,
        local_device_ids=int(local) if local and "JAX_LOCAL_DEVICE_IDS" not in os.environ else None,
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
def supervised() -> Iterator[None]:
    """Wraps a whole command. If it fails after `connect`, the other processes are told."""
    global _watchdog
    try:
        yield
    except BaseException as error:
        if _watchdog and _watchdog.has_others and not isinstance(error, Stopped):
            _watchdog.fail(error)
        raise
    finally:
        if _watchdog:
            _watchdog.finish()
        _watchdog = None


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


def barrier() -> None:
    """Waits until every process has called it."""
    gather(0)
