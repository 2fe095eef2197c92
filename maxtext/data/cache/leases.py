"""Marks a cache in a bucket as in use, by leases that end unless they are renewed.

A lease is an empty object, whose name has its kind and the time. A user and a remover each write
their own first, and then list the others'. A listing shows every finished write, so at least one of
the two sees the other. The remover then gives up, and the user waits.
"""

import contextlib
import logging
import re
import threading
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from maxtext.errors import UserError, describe
from maxtext.io import storage

FOLDER = "leases"
LIFE_SECONDS = 300.0  # A lease is renewed five times in it, so clocks may differ by four fifths.
_USING, _USED, _REMOVING = "using", "used", "removing"
_PAUSE_SECONDS = 1.0
log = logging.getLogger(__name__)


class _Lease(NamedTuple):
    path: str
    kind: str
    at: float

    @property
    def is_alive(self) -> bool:
        return self.kind != _USED and time.time() - self.at < LIFE_SECONDS


@contextlib.contextmanager
def using(folder: str, is_first: bool) -> Iterator[None]:
    """Holds a lease, once no removal is under way. A job's first process also records the use."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_renewed(folder, _USING))
        except OSError as error:
            log.warning(
                f"{folder} cannot be marked as in use ({describe(error)}), so `maxtext cache` "
                "would not keep others from removing it"
            )
            is_first = False
        if _alive(folder, _REMOVING):
            log.warning("Waiting for `maxtext cache`, which is removing %s", folder)
            while _alive(folder, _REMOVING):
                time.sleep(_PAUSE_SECONDS)
        yield
        if is_first:
            with contextlib.suppress(OSError, UserError):  # Only the time of the last use is lost.
                _remove_ended(folder)
                _write(folder, _USED)


@contextlib.contextmanager
def removing(folder: str) -> Iterator[None]:
    """Holds a remover's lease. Raises UserError if the cache is in use."""
    with _renewed(folder, _REMOVING):
        if is_in_use(folder):
            raise UserError(
                "it is in use; try again when that command has ended, or "
                f"{LIFE_SECONDS / 60:g} minutes after it was killed"
            )
        yield
        _remove_ended(folder)


def is_in_use(folder: str) -> bool:
    """Returns whether any user's lease is alive."""
    return _alive(folder, _USING)


def last_use(folder: str) -> float | None:
    """Returns the time of a user's latest lease, or None if there is none."""
    return max((own.at for own in _leases(folder) if own.kind != _REMOVING), default=None)


def _alive(folder: str, kind: str) -> bool:
    return any(own.kind == kind and own.is_alive for own in _leases(folder))


def _leases(folder: str) -> list[_Lease]:
    names = storage.children(f"{folder}/{FOLDER}")
    matches = (re.fullmatch(r"([a-z]+)_[0-9a-f]+_at_(\d+)", name) for name in names)
    return [_Lease(f"{folder}/{FOLDER}/{m[0]}", m[1], int(m[2]) / 1e9) for m in matches if m]


def _remove_ended(folder: str) -> None:
    for lease in _leases(folder):
        if not lease.is_alive:
            storage.remove(lease.path)


def _write(folder: str, kind: str) -> str:
    """Writes a lease under a new name, as Google Cloud Storage limits the writes to any one."""
    path = f"{folder}/{FOLDER}/{kind}_{uuid.uuid4().hex}_at_{time.time_ns()}"
    storage.write(path, b"")
    return path


@contextlib.contextmanager
def _renewed(folder: str, kind: str) -> Iterator[None]:
    """Keeps a lease alive on a thread. The last two stay, so that a listing cannot miss both."""
    paths, has_ended = [_write(folder, kind)], threading.Event()

    def renew() -> None:
        while not has_ended.wait(LIFE_SECONDS / 5):
            with contextlib.suppress(OSError):  # The next try may succeed.
                paths.append(_write(folder, kind))
                if len(paths) > 2:
                    storage.remove(paths.pop(0))

    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        yield
    except GeneratorExit:  # The garbage collector's, on any thread, so it must make no request.
        has_ended.set()
        raise
    finally:
        if not has_ended.is_set():
            has_ended.set()
            thread.join()
            for path in paths:
                with contextlib.suppress(OSError):  # It ends by itself.
                    storage.remove(path)
