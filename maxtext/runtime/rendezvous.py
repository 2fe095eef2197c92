"""Before JAX connects, process 0 counts who is there. JAX itself would abort, and name no one.

It uses the coordinator's own port, which it gives up once all have come.
"""

import dataclasses
import logging
import selectors
import socket
import time
from typing import Any

from maxtext.errors import RunError, UserError
from maxtext.runtime.connection import Connection, listed

_PROTOCOL = "maxtext roll call 1"
_REPORT_SECONDS = 5
_GRACE_SECONDS = 5  # After a fault, so that those still starting are told of it too.
_MAX_STRANGERS = 256
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Member:
    rank: int
    count: int
    job: str  # The launcher's name for it, if it gives one. Other jobs are turned away.
    facts: dict[str, str]  # Versions and keys, which all must share.
    seconds: float  # For how long it will wait.
    host: str = dataclasses.field(default_factory=socket.gethostname)

    def __str__(self) -> str:
        return f"process {self.rank} on {self.host}"


def join(me: Member, host: str, port: int) -> dict[int, Connection]:
    """Returns open wires by rank: to all the others for process 0, and else to process 0."""
    if me.rank == 0:
        try:
            listener = _listen(host, port)
        except OSError as error:  # If another process 0 holds the port, it will say so.
            problem = f"process 0 cannot listen on port {port}: {error.strerror}; choose another"
            return _answer(dataclasses.replace(me, seconds=3), host, port, UserError(problem))
        with listener:
            return _Call(me, listener).run()
    absent = (
        f"after {me.seconds:g} s, missing: process 0, which should listen on {host}:{port}. If it "
        f"is running, it cannot be reached from here, or has started with another process {me.rank}"
    )
    return _answer(me, host, port, RunError(absent))


def is_loopback(host: str) -> bool:
    return host.startswith("127.") or host in ("localhost", "::1")


def _listen(host: str, port: int) -> socket.socket:
    if is_loopback(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)


def _answer(me: Member, host: str, port: int, if_absent: Exception) -> dict[int, Connection]:
    deadline = time.monotonic() + me.seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            wire = Connection(socket.create_connection((host, port), min(left, 5)))
        except OSError:  # Not listening yet, or not even in the name service.
            time.sleep(0.1)
            continue
        wire.send(protocol=_PROTOCOL, **dataclasses.asdict(me) | {"seconds": left})
        with selectors.DefaultSelector() as selector:
            selector.register(wire, selectors.EVENT_READ)
            messages: Any = []
            while messages == [] and selector.select(deadline + 2 - time.monotonic()):
                messages = wire.receive()
        verdict = messages[0] if messages else {}
        if verdict.get("go"):
            return {0: wire}
        wire.close()
        if "fault" in verdict:
            raise (UserError if verdict.get("is_users") else RunError)(verdict["fault"])
        time.sleep(0.5)
    raise if_absent


class _Call:
    def __init__(self, me: Member, listener: socket.socket) -> None:
        self._me, self._listener = me, listener
        self._selector = selectors.DefaultSelector()
        self._members: dict[Connection, Member] = {}
        self._strangers: list[Connection] = []
        self._started = time.monotonic()
        self._deadline = self._started + me.seconds
        self._fault: Exception | None = None
        self._told = 1

    def run(self) -> dict[int, Connection]:
        reported = self._started
        with self._selector:
            self._selector.register(self._listener, selectors.EVENT_READ)
            while self._missing() and time.monotonic() < self._deadline and not self._fault:
                self._serve()
                if time.monotonic() - reported > _REPORT_SECONDS:
                    reported, here = time.monotonic(), len(self._members) + 1
                    log.info(
                        "%d of %d are here; waiting for %s",
                        here,
                        self._me.count,
                        listed(self._missing()),
                    )
            self._fault = self._fault or self._absence() or self._disagreement()
            if self._fault:
                self._tell_all()
                raise self._fault
        for wire in self._strangers:
            wire.close()
        self._listener.close()  # Before anyone goes on, or JAX's clients would find us there.
        for wire in self._members:
            wire.send(go=True)
        return {member.rank: wire for wire, member in self._members.items()}

    def _missing(self) -> list[int]:
        here = {member.rank for member in self._members.values()}
        return [rank for rank in range(1, self._me.count) if rank not in here]

    def _serve(self) -> None:
        for key, _ in self._selector.select(0.1):
            wire: Any = key.fileobj
            if wire is self._listener:
                self._accept()
            elif wire.fileno() < 0:  # Dropped since the select.
                continue
            elif (messages := wire.receive()) is None:
                self._drop(wire)
            elif messages and wire in self._strangers:
                self._greet(wire, messages[0])

    def _accept(self) -> None:
        try:
            wire = Connection(self._listener.accept()[0])
        except OSError:
            return
        self._selector.register(wire, selectors.EVENT_READ)
        self._strangers.append(wire)
        if len(self._strangers) > _MAX_STRANGERS:  # One of ours would try again.
            self._drop(self._strangers[0])

    def _drop(self, wire: Connection) -> None:
        self._selector.unregister(wire)
        self._members.pop(wire, None)
        self._strangers = [other for other in self._strangers if other is not wire]
        wire.close()

    def _greet(self, wire: Connection, hello: dict[str, Any]) -> None:
        me, types = self._me, {"rank": int, "count": int, "job": str, "facts": dict, "host": str}
        fits = all(type(hello.get(name)) is kind for name, kind in types.items())
        if not (
            fits and hello.get("protocol") == _PROTOCOL and 0 <= hello["rank"] < hello["count"]
        ):
            return self._drop(wire)
        if hello["job"] != me.job:
            wire.send(fault="the coordinator's port belongs to another job", is_users=True)
            return self._drop(wire)
        seconds = hello["seconds"] if type(hello.get("seconds")) in (int, float) else me.seconds
        new = Member(**{name: hello[name] for name in types}, seconds=seconds)
        for old in me, *self._members.values():
            if old.rank == new.rank:
                cause = f"process {new.rank} is claimed twice, on {old.host} and on {new.host}"
                self._fault = self._fault or UserError(f"{cause}; give each its own rank")
        if new.count != me.count:
            cause = f"{new} expects {new.count} processes, and process 0 expects {me.count}"
            self._fault = self._fault or UserError(cause)
        self._strangers.remove(wire)
        self._members[wire] = new
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _absence(self) -> Exception | None:
        if not (missing := self._missing()):
            return None
        return RunError(
            f"after {time.monotonic() - self._started:.0f} s, missing: {listed(missing)}. See why "
            "they did not start, or raise jax_distributed_initialization_timeout"
        )

    def _disagreement(self) -> Exception | None:
        ours = self._me.facts
        for member in sorted(self._members.values(), key=lambda member: member.rank):
            names = [
                name for name in ours | member.facts if ours.get(name) != member.facts.get(name)
            ]
            told = [
                f"{name} is {member.facts.get(name)} there and {ours.get(name)} here"
                for name in names
            ]
            if told:
                return UserError(
                    f"{member} differs from process 0: {'; '.join(told[:5])}. Start every process "
                    "with the same versions and arguments"
                )
        return None

    def _tell_all(self) -> None:
        is_users = isinstance(self._fault, UserError)
        end = time.monotonic() + _GRACE_SECONDS * is_users
        while True:
            for wire in list(self._members):
                wire.send(fault=str(self._fault), is_users=is_users)
                self._drop(wire)
                self._told += 1
            if self._told >= self._me.count or time.monotonic() > end:
                return
            self._serve()
