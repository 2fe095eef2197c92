"""Locks a cache, so that it is not removed while it is in use, nor used while being removed.

On a disk, users share a lock and a remover needs it alone. The operating system lets go of it when
a process ends, however it ends. A bucket has no locks, so there `leases.py` stands in.
"""

import contextlib
import contextvars
import fcntl
import os
from collections.abc import Callable, Iterator

from maxtext.data.cache import leases
from maxtext.errors import UserError
from maxtext.io import storage

LOCK_FILE = "use.lock"  # Its modification time is that of the last use.
_scope = contextvars.ContextVar[contextlib.ExitStack | None]("holds", default=None)


class Hold:
    """Marks a cache's folder as in use, and makes it if need be. It waits for a removal to end.

    That lasts until `release` or the end of a `scope`; outside one, while this object lives.
    `is_first` says that this is the first process of its job.
    """

    def __init__(self, folder: str, is_first: bool = True) -> None:
        held = contextlib.ExitStack()
        is_remote = storage.is_remote(folder)
        held.enter_context(leases.using(folder, is_first) if is_remote else _using(folder))
        self.release = held.close
        at_end_of_scope(self.release)


def at_end_of_scope(callback: Callable[[], object]) -> None:
    """Has a function called when the current `scope` ends, if there is one."""
    if stack := _scope.get():
        stack.callback(callback)


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Releases, at its end, the holds that this thread took within it."""
    with contextlib.ExitStack() as stack:
        stack.callback(_scope.reset, _scope.set(stack))
        yield


@contextlib.contextmanager
def alone(folder: str) -> Iterator[None]:
    """Keeps all users out of a cache, and at its end removes the marks of use.

    Raises UserError if the cache is in use, or if that cannot be known.
    """
    if storage.is_remote(folder):
        with leases.removing(folder):
            yield
        return
    with contextlib.ExitStack() as of_folder:
        with contextlib.ExitStack() as of_file:
            try:
                _lock(of_folder, folder, os.O_RDONLY, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path, flags = f"{folder}/{LOCK_FILE}", os.O_RDWR | os.O_CREAT
                error = _lock(of_file, path, flags, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError("it is in use; try again when that command has ended") from None
            if error:
                raise UserError(f"it cannot be locked ({error.strerror}), so it may be in use")
            yield
            storage.remove(path)
        with contextlib.suppress(OSError):  # It holds something else, or a new user's lock.
            os.rmdir(folder)


def is_in_use(folder: str) -> bool:
    """Returns whether some process is known to hold the cache now. It changes nothing."""
    if storage.is_remote(folder):
        return leases.is_in_use(folder)
    with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
        try:
            _lock(stack, folder, os.O_RDONLY, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _lock(stack, f"{folder}/{LOCK_FILE}", os.O_RDWR, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def last_use(folder: str) -> float | None:
    """Returns when the cache was last held, as `time.time` gives it; None if that is not known."""
    if storage.is_remote(folder):
        return leases.last_use(folder)
    with contextlib.suppress(OSError):
        return os.stat(f"{folder}/{LOCK_FILE}").st_mtime
    return None


@contextlib.contextmanager
def _using(folder: str) -> Iterator[None]:
    """Shares the locks of a local folder and of its lock file.

    It takes both, as a user who may only read cannot make the file, and as NFS does not carry a
    folder's lock to other hosts.
    """
    path = f"{folder}/{LOCK_FILE}"
    while True:
        with contextlib.ExitStack() as stack:
            try:
                with contextlib.suppress(FileExistsError):
                    os.makedirs(folder)
                _lock(stack, folder, os.O_RDONLY, fcntl.LOCK_SH)
                _lock(stack, path, os.O_RDONLY | os.O_CREAT, fcntl.LOCK_SH)
            except FileNotFoundError:
                if any(map(os.path.islink, (folder, path))):  # It leads nowhere.
                    raise
                continue  # It was removed in the meantime.
            _touch(path)
            stack.callback(_touch, path)
            yield
            return


def _lock(stack: contextlib.ExitStack, path: str, flags: int, kind: int) -> OSError | None:
    """Locks a path until the stack closes. Returns the error if it cannot be locked at all.

    Raises:
      BlockingIOError: if another has it, and `kind` does not wait.
      FileNotFoundError: if it is gone, or was removed before the lock was granted.
    """
    try:
        stack.callback(os.close, handle := os.open(path, flags, 0o666))
        fcntl.flock(handle, kind)
        if not os.path.samestat(os.fstat(handle), os.stat(path)):
            raise FileNotFoundError(path)
    except (BlockingIOError, FileNotFoundError):
        raise
    except OSError as error:
        return error
    return None


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):  # A finished cache may be read-only.
        os.utime(path)
