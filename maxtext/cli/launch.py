"""`maxtext launch`: runs a command as several processes on this machine."""

import argparse
import contextlib
import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from maxtext import errors
from maxtext.cli import commands
from maxtext.errors import RunError, Stopped, UserError
from maxtext.reporting import console
from maxtext.runtime import launchers
from maxtext.runtime.watchdog import BLAMELESS_STATUSES

MAX_PROCESSES = 1024
_GRACE_SECONDS = 10  # For the others to end by themselves once one has failed.
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_BLAMELESS = *BLAMELESS_STATUSES, -signal.SIGABRT
log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "maxtext launch",
        description=__doc__.partition(": ")[2],
        epilog="Example:\n  maxtext launch --processes 2 train demo.yml steps=5 run_name=pair",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--processes", type=int, required=True, metavar="N")
    parser.add_argument(
        "--devices-per-process",
        type=int,
        default=os.environ.get("JAX_NUM_CPU_DEVICES", "1"),
        metavar="M",
        help="GPUs, or simulated CPU devices",
    )
    parser.add_argument(
        "--restarts",
        type=int,
        default=0,
        metavar="R",
        help="after a failure, from the last checkpoint",
    )
    parser.add_argument("command", choices=[*commands.with_config(), "doctor"], metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the command's own")
    options = parser.parse_args(arguments)
    sizes = options.processes, options.devices_per_process
    if not 0 < min(sizes) <= max(sizes) <= MAX_PROCESSES or options.restarts < 0:
        parser.error(f"N and M must be from 1 to {MAX_PROCESSES:,}, and R cannot be negative")
    return options


def main(arguments: Sequence[str]) -> None:
    """Starts the processes, passes signals on to them, and restarts them after a failure."""
    options, received, processes = _parse(arguments), [], list[subprocess.Popen]()
    console.start_logging(is_leader=True)
    launchers.require_single_node("`maxtext launch` joins only the processes of one")

    def forward(number: int, frame: Any) -> None:
        received.append(number)
        for process in processes:
            process.send_signal(number)

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # As by nohup.
            signal.signal(number, forward)
    for restart in range(options.restarts + 1):
        with tempfile.TemporaryDirectory() as folder:
            try:
                _start(options, folder, processes)
                status, cause = _wait(processes, folder)
            finally:
                _end(processes)
        if status == 0:
            return
        if received:
            raise Stopped(received[0], "all processes have ended")
        if status == 2 or restart == options.restarts:  # An error in the input would only recur.
            raise (UserError if status == 2 else RunError)(cause)
        log.warning("%s. Restart %d of %d", cause, restart + 1, options.restarts)


def _start(options: argparse.Namespace, folder: str, processes: list[subprocess.Popen]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    devices = options.devices_per_process
    shared = os.environ | {
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}",
        "JAX_NUM_PROCESSES": str(options.processes),
        "JAX_NUM_CPU_DEVICES": str(devices),
        "MAXTEXT_JOB_ID": uuid.uuid4().hex,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    for rank in range(options.processes):
        own = {
            "JAX_PROCESS_ID": str(rank),
            "JAX_LOCAL_DEVICE_IDS": ",".join(str(rank * devices + i) for i in range(devices)),
            errors.ERROR_FILE: f"{folder}/{rank}",
        }
        command = [sys.executable, "-P", "-m", "maxtext", options.command, *options.arguments]
        # In a session of its own, it gets a Ctrl-C once: from us, and not from the terminal too.
        processes.append(
            subprocess.Popen(
                command, env=shared | own, start_new_session=True, preexec_fn=_die_with_us
            )
        )


def _die_with_us() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait(processes: Sequence[subprocess.Popen], folder: str) -> tuple[int, str]:
    """Waits for the processes. Returns the status of the one to blame, and a sentence about it."""
    failed: dict[int, int] = {}  # In the order in which they ended.
    deadline, is_running = float("inf"), True
    while is_running and time.monotonic() < deadline:
        time.sleep(0.05)
        statuses = [process.poll() for process in processes]
        failed |= {rank: status for rank, status in enumerate(statuses) if status}
        is_running = None in statuses
        # Those that end on a signal have saved, but the others may still be writing.
        if set(failed.values()) - {128 + number for number in _STOP_SIGNALS}:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if not failed:
        return 0, ""
    rank = min(failed, key=lambda rank: failed[rank] in _BLAMELESS)
    status, said = failed[rank], Path(folder, str(rank))
    if said.exists() and (message := said.read_text()):  # On a full disk it stays empty.
        return status, message
    if status > 0:
        return status, f"process {rank} ended with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return status, f"process {rank} was killed by {signal.Signals(-status).name}{hint}"


def _end(processes: list[subprocess.Popen]) -> None:
    while processes:
        process = processes.pop()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # With whatever it has started.
        process.wait()
