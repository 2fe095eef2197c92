"""Ends every process of a job, with a name, when one of them dies, fails or gets stuck.

A collective that lacks a member waits for ever, and nothing can interrupt it. So a thread keeps
the roll call's wires, hears every second how far each process is, and ends its own process.
"""

import faulthandler
import os
import selectors
import sys
import threading
import time
from typing import Any, NoReturn

from maxtext import errors
from maxtext.runtime.connection import Connection, listed

BECAUSE_OF_ANOTHER = 75  # The exit status of a process that did nothing wrong itself.
SILENCE_SECONDS = 120
_BEAT_SECONDS = 1


class Watchdog:
    def __init__(self, rank: int, wires: dict[int, Connection], stall_seconds: float) -> None:
        """A `stall_seconds` of 0 lets a step take any time."""
        self._rank, self._wires, self._stall = rank, wires, stall_seconds
        self._silence = min(SILENCE_SECONDS, max(5, stall_seconds) if stall_seconds else 1e9)
        self._progress: tuple[int, str] = 0, "starting"
        self.has_others, self._theirs = bool(wires), dict.fromkeys(wires, self._progress)
        self._quiet, self._waited = dict.fromkeys(wires, 0.0), 0.0
        self._done, self._ending = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        if wires or stall_seconds:
            self._thread.start()

    def advance(self, doing: str) -> None:
        """Every process makes the same calls, so the count tells who is behind. The first starts
        the clock: compiling and loading may take any time."""
        self._progress, self._waited = (self._progress[0] + 1, doing), 0.0

    def finish(self) -> None:
        self._done.set()
        for wire in list(self._wires.values()):
            wire.send(bye=True)

    def fail(self, error: BaseException) -> NoReturn:
        """Does not return through JAX's own shutdown, which would wait for the others."""
        if not isinstance(error, errors.EXPECTED):
            time.sleep(2)  # It may be a broken collective, whose cause the thread is about to hear.
        self._ending.acquire()
        status, message = errors.report(error, f"process {self._rank}: ")
        self._leave(status, f"process {self._rank} failed: {message}", status, False)

    def _leave(self, own: int, cause: str, theirs: int, stacks: bool) -> NoReturn:
        for wire in list(self._wires.values()):
            wire.send(end=cause[:2000], status=theirs, stacks=stacks)
        sys.stdout.flush()
        if self._rank == 0 and self._wires:
            time.sleep(1)  # JAX aborts the others as soon as this one is gone.
        os._exit(own)

    def _end(self, cause: str, status: int = 1, stacks: bool = True) -> NoReturn:
        self._ending.acquire()
        if stacks:
            print(f"The stacks of process {self._rank}:", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
        errors.say(f"process {self._rank} stops, as {cause}")
        own = 2 if status == 2 else BECAUSE_OF_ANOTHER if self.has_others else 1
        self._leave(own, cause, status, stacks)

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, wire in self._wires.items():
                selector.register(wire, selectors.EVENT_READ, rank)
            while not self._done.is_set():
                # Beats are counted, and not the clock, so that a suspended job can go on.
                end = time.monotonic() + _BEAT_SECONDS
                while (left := end - time.monotonic()) > 0:
                    for key, _ in selector.select(left):
                        if not self._hear(key.data, self._wires[key.data].receive()):
                            selector.unregister(self._wires.pop(key.data))
                if not self._done.is_set():
                    self._beat()

    def _hear(self, rank: int, messages: list[dict[str, Any]] | None) -> bool:
        """Whether more may come."""
        if self._done.is_set() or any("bye" in message for message in messages or []):
            return False
        if messages is None:
            self._end(f"process {rank} died while {self._theirs[rank][1]}")
        self._quiet[rank] = 0
        for message in messages:
            if "end" in message:
                if (
                    message["status"] == 2
                ):  # A fault in the input, which this one may be about to meet.
                    time.sleep(0.5)
                self._end(message["end"], message["status"], message["stacks"])
            self._theirs[rank] = message["count"], message["doing"]
        return True

    def _beat(self) -> None:
        count, doing = self._progress
        if count or any(theirs for theirs, _ in self._theirs.values()):
            self._waited += _BEAT_SECONDS
        for rank, wire in self._wires.items():
            wire.send(count=count, doing=doing)
            self._quiet[rank] += _BEAT_SECONDS
        if silent := [rank for rank in self._wires if self._quiet[rank] > self._silence]:
            self._end(f"{listed(silent)} has not answered for {self._silence:g} s")
        if self._rank == 0 and 0 < self._stall < self._waited:
            everyone = {0: self._progress} | self._theirs
            least, doing = min(everyone.values())
            behind = sorted(rank for rank, (count, _) in everyone.items() if count == least)
            self._end(
                f"{listed(behind)} got stuck while {doing}, for over "
                f"stall_timeout_seconds={self._stall:g}"
            )
