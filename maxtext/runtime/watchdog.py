"""Ends every process of a job, and names the cause, when one of them dies, fails or gets stuck.

A collective that lacks a member waits for ever, and nothing can interrupt it. So a thread keeps the
connections of the rendezvous, exchanges heartbeats with each process's progress, and ends its own
process.
"""

import faulthandler
import os
import selectors
import sys
import threading
import time
from typing import Any, NoReturn

from maxtext import errors
from maxtext.runtime import launchers
from maxtext.runtime.connection import Connection, listed

BECAUSE_OF_ANOTHER = 75  # The exit status of a process that did nothing wrong itself.
RESTART_UNDER_XPK = 42  # In its place: XPK ends the whole job on any other status below 127.
BLAMELESS_STATUSES = BECAUSE_OF_ANOTHER, RESTART_UNDER_XPK
SILENCE_SECONDS = 120
_HEARTBEAT_SECONDS = 1


class Watchdog:
    """Watches this process and its peers from a thread.

    `connections` are those of `rendezvous.join`. A `stall_seconds` of 0 lets a step take any time.
    """

    def __init__(self, rank: int, connections: dict[int, Connection], stall_seconds: float) -> None:
        self._rank, self._connections, self._stall_limit = rank, connections, stall_seconds
        self._silence_limit = min(SILENCE_SECONDS, max(5, stall_seconds) if stall_seconds else 1e9)
        self._progress: tuple[int, str] = 0, "starting"
        self.has_others, self._peer_progress = (
            bool(connections),
            dict.fromkeys(connections, self._progress),
        )
        self._silent_seconds, self._waited = dict.fromkeys(connections, 0.0), 0.0
        self._done, self._ending = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        if connections or stall_seconds:
            self._thread.start()

    def advance(self, doing: str) -> None:
        """Records that this process has made progress, and what it is `doing` now.

        Every process makes the same calls, so their number tells who is behind. The first call
        starts the stall timer, as compiling and loading may take any time.
        """
        self._progress, self._waited = (self._progress[0] + 1, doing), 0.0

    def finish(self) -> None:
        """Stops watching, and tells the peers that this process is leaving cleanly."""
        self._done.set()
        for connection in list(self._connections.values()):
            connection.send(bye=True)

    def fail(self, error: BaseException) -> NoReturn:
        """Reports an error of this process to the user and to the peers, and exits.

        It skips JAX's own shutdown, which would wait for the others.
        """
        if not isinstance(error, errors.EXPECTED) or isinstance(error, ConnectionError):
            time.sleep(2)  # It may be a broken collective, whose cause the thread is about to hear.
        self._ending.acquire()
        status, message = errors.report(error, f"process {self._rank}: ")
        self._exit(status, f"process {self._rank} failed: {message}", status, False)

    def _exit(self, own: int, cause: str, theirs: int, stacks: bool) -> NoReturn:
        """Sends the peers the cause and the status `theirs`, and exits with the status `own`."""
        for connection in list(self._connections.values()):
            connection.send(end=cause[:2000], status=theirs, stacks=stacks)
        sys.stdout.flush()
        if self._rank == 0 and self._connections:
            time.sleep(1)  # JAX aborts the others as soon as this one is gone.
        os._exit(own)

    def _abort(self, cause: str, status: int = 1, stacks: bool = True) -> NoReturn:
        self._ending.acquire()
        if stacks:
            print(f"The stacks of process {self._rank}:", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
        errors.say(f"process {self._rank} stops, as {cause}")
        own = BECAUSE_OF_ANOTHER if self.has_others else 1
        if status == 2:  # An error in the input is the same error in every process.
            own = 2
        elif launchers.is_xpk():
            own = RESTART_UNDER_XPK
        self._exit(own, cause, status, stacks)

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, connection in self._connections.items():
                selector.register(connection, selectors.EVENT_READ, rank)
            while not self._done.is_set():
                # Time is counted in heartbeats, not by the clock, so a suspended job can go on.
                end = time.monotonic() + _HEARTBEAT_SECONDS
                while (left := end - time.monotonic()) > 0:
                    for key, _ in selector.select(left):
                        if not self._handle(key.data, self._connections[key.data].receive()):
                            selector.unregister(self._connections.pop(key.data))
                if not self._done.is_set():
                    self._heartbeat()

    def _handle(self, rank: int, messages: list[dict[str, Any]] | None) -> bool:
        """Handles a peer's messages, and returns whether more may come."""
        if self._done.is_set() or any("bye" in message for message in messages or []):
            return False
        if messages is None:
            self._abort(f"process {rank} died while {self._peer_progress[rank][1]}")
        self._silent_seconds[rank] = 0
        for message in messages:
            if "end" in message:
                # This process may be about to meet the same error in the input, and report it.
                if message["status"] == 2:
                    time.sleep(0.5)
                self._abort(message["end"], message["status"], message["stacks"])
            self._peer_progress[rank] = message["count"], message["doing"]
        return True

    def _heartbeat(self) -> None:
        count, doing = self._progress
        if count or any(theirs for theirs, _ in self._peer_progress.values()):
            self._waited += _HEARTBEAT_SECONDS
        for rank, connection in self._connections.items():
            connection.send(count=count, doing=doing)
            self._silent_seconds[rank] += _HEARTBEAT_SECONDS
        if silent := [
            rank for rank in self._connections if self._silent_seconds[rank] > self._silence_limit
        ]:
            self._abort(f"{listed(silent)} has not answered for {self._silence_limit:g} s")
        if self._rank == 0 and 0 < self._stall_limit < self._waited:
            everyone = {0: self._progress} | self._peer_progress
            least, doing = min(everyone.values())
            behind = sorted(rank for rank, (count, _) in everyone.items() if count == least)
            self._abort(
                f"{listed(behind)} got stuck while {doing}, for over "
                f"stall_timeout_seconds={self._stall_limit:g}"
            )
