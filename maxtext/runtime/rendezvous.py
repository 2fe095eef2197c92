"""The rendezvous of a job's processes, before JAX connects them.

Process 0 checks that all have started and agree, and names those that have not. JAX itself would
abort, and name no one. The rendezvous uses the port of JAX's coordinator, and releases it once all
have joined.
"""

import dataclasses
import logging
import selectors
import socket
import time
from typing import Any

from maxtext.errors import RunError, UserError
from maxtext.runtime.connection import Connection, listed

_PROTOCOL = "maxtext roll call 1"  # Sent in every greeting, so it cannot change.
_REPORT_SECONDS = 5
_GRACE_SECONDS = 5  # After a user's error, so that processes still starting hear of it too.
_MAX_UNIDENTIFIED = 256
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Member:
    """What a process tells process 0 about itself."""

    rank: int
    count: int
    job: str  # The launcher's name for it, if it gives one. Other jobs are turned away.
    facts: dict[str, str]  # Versions and config values, which must be equal in all processes.
    seconds: float  # How long it will wait for the others.
    host: str = dataclasses.field(default_factory=socket.gethostname)

    def __str__(self) -> str:
        return f"process {self.rank} on {self.host}"


def join(me: Member, host: str, port: int) -> dict[int, Connection]:
    """Waits for all processes, and returns open connections by rank.

    Process 0 gets one to every other process, and the others get one to process 0. Raises RunError
    if a process is missing, and UserError if the processes disagree.
    """
    if me.rank == 0:
        try:
            listener = _listen(host, port)
        except OSError as error:  # If another process 0 holds the port, it will say so.
            problem = f"process 0 cannot listen on port {port}: {error.strerror}; choose another"
            return _join_coordinator(
                dataclasses.replace(me, seconds=3), host, port, UserError(problem)
            )
        with listener:
            return _Coordinator(me, listener).run()
    absent = (
        f"after {me.seconds:g} s, missing: process 0, which should listen on {host}:{port}. If it "
        f"is running, it cannot be reached from here, or has started with another process {me.rank}"
    )
    return _join_coordinator(me, host, port, RunError(absent))


def is_loopback(host: str) -> bool:
    """Returns whether the host name or address is this machine's loopback."""
    return host.startswith("127.") or host in ("localhost", "::1")


def _listen(host: str, port: int) -> socket.socket:
    if is_loopback(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)


def _join_coordinator(
    me: Member, host: str, port: int, if_absent: Exception
) -> dict[int, Connection]:
    """Greets process 0 until it replies, and raises `if_absent` if it does not in time."""
    deadline = time.monotonic() + me.seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            connection = Connection(socket.create_connection((host, port), min(left, 5)))
        except OSError:  # Not listening yet, or not even in the name service.
            time.sleep(0.1)
            continue
        connection.send(protocol=_PROTOCOL, **dataclasses.asdict(me) | {"seconds": left})
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            messages: Any = []
            while messages == [] and selector.select(deadline + 2 - time.monotonic()):
                messages = connection.receive()
        reply = messages[0] if messages else {}
        if reply.get("go"):
            return {0: connection}
        connection.close()
        if "fault" in reply:
            raise (UserError if reply.get("is_users") else RunError)(reply["fault"])
        time.sleep(0.5)
    raise if_absent


class _Coordinator:
    """Process 0's side of the rendezvous."""

    def __init__(self, me: Member, listener: socket.socket) -> None:
        self._me, self._listener = me, listener
        self._selector = selectors.DefaultSelector()
        self._members: dict[Connection, Member] = {}
        self._unidentified: list[Connection] = []
        self._started = time.monotonic()
        self._deadline = self._started + me.seconds
        self._error: Exception | None = None
        self._notified = 1

    def run(self) -> dict[int, Connection]:
        """Returns the connections by rank once all have joined, or raises and tells them why."""
        reported = self._started
        with self._selector:
            self._selector.register(self._listener, selectors.EVENT_READ)
            while self._missing() and time.monotonic() < self._deadline and not self._error:
                self._serve()
                if time.monotonic() - reported > _REPORT_SECONDS:
                    reported, here = time.monotonic(), len(self._members) + 1
                    log.info(
                        "%d of %d are here; waiting for %s",
                        here,
                        self._me.count,
                        listed(self._missing()),
                    )
            self._error = self._error or self._missing_error() or self._mismatch_error()
            if self._error:
                self._broadcast_error()
                raise self._error
        for connection in self._unidentified:
            connection.close()
        self._listener.close()  # First, or JAX's clients would connect to this listener.
        for connection in self._members:
            connection.send(go=True)
        return {member.rank: connection for connection, member in self._members.items()}

    def _missing(self) -> list[int]:
        here = {member.rank for member in self._members.values()}
        return [rank for rank in range(1, self._me.count) if rank not in here]

    def _serve(self) -> None:
        """Handles what arrives within a tenth of a second."""
        for key, _ in self._selector.select(0.1):
            connection: Any = key.fileobj
            if connection is self._listener:
                self._accept()
            elif connection.fileno() < 0:  # Dropped since the select.
                continue
            elif (messages := connection.receive()) is None:
                self._drop(connection)
            elif messages and connection in self._unidentified:
                self._admit(connection, messages[0])

    def _accept(self) -> None:
        try:
            connection = Connection(self._listener.accept()[0])
        except OSError:
            return
        self._selector.register(connection, selectors.EVENT_READ)
        self._unidentified.append(connection)
        if len(self._unidentified) > _MAX_UNIDENTIFIED:  # A real member would reconnect.
            self._drop(self._unidentified[0])

    def _drop(self, connection: Connection) -> None:
        self._selector.unregister(connection)
        self._members.pop(connection, None)
        self._unidentified = [other for other in self._unidentified if other is not connection]
        connection.close()

    def _admit(self, connection: Connection, hello: dict[str, Any]) -> None:
        """Makes the sender of a valid greeting a member, and drops any other."""
        me, types = self._me, {"rank": int, "count": int, "job": str, "facts": dict, "host": str}
        fits = all(type(hello.get(name)) is kind for name, kind in types.items())
        if not (
            fits and hello.get("protocol") == _PROTOCOL and 0 <= hello["rank"] < hello["count"]
        ):
            self._drop(connection)
            return
        if hello["job"] != me.job:
            connection.send(fault="the coordinator's port belongs to another job", is_users=True)
            self._drop(connection)
            return
        seconds = hello["seconds"] if type(hello.get("seconds")) in (int, float) else me.seconds
        new = Member(**{name: hello[name] for name in types}, seconds=seconds)
        for old in me, *self._members.values():
            if old.rank == new.rank:
                cause = f"process {new.rank} is claimed twice, on {old.host} and on {new.host}"
                self._error = self._error or UserError(f"{cause}; give each its own rank")
        if new.count != me.count:
            cause = f"{new} expects {new.count} processes, and process 0 expects {me.count}"
            self._error = self._error or UserError(cause)
        self._unidentified.remove(connection)
        self._members[connection] = new
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _missing_error(self) -> Exception | None:
        if not (missing := self._missing()):
            return None
        return RunError(
            f"after {time.monotonic() - self._started:.0f} s, missing: {listed(missing)}. See why "
            "they did not start, or raise jax_distributed_initialization_timeout"
        )

    def _mismatch_error(self) -> Exception | None:
        ours = self._me.facts
        for member in sorted(self._members.values(), key=lambda member: member.rank):
            names = [
                name for name in ours | member.facts if ours.get(name) != member.facts.get(name)
            ]
            differences = [
                f"{name} is {member.facts.get(name)} there and {ours.get(name)} here"
                for name in names
            ]
            if differences:
                return UserError(
                    f"{member} differs from process 0: {'; '.join(differences[:5])}. Start every "
                    "process with the same versions and arguments"
                )
        return None

    def _broadcast_error(self) -> None:
        is_users = isinstance(self._error, UserError)
        end = time.monotonic() + (_GRACE_SECONDS if is_users else 0)
        while True:
            for connection in list(self._members):
                connection.send(fault=str(self._error), is_users=is_users)
                self._drop(connection)
                self._notified += 1
            if self._notified >= self._me.count or time.monotonic() > end:
                return
            self._serve()
