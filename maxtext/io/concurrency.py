"""Runs many small requests to a bucket concurrently, under one shared limit.

The code only says which requests are independent. How many may be open is up to whoever started
its thread, so that one limit holds over all the readers of all the sources of a batch.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_thread = threading.local()


def request_pool(limit: int) -> ThreadPoolExecutor:
    """Returns a pool whose threads together have at most `limit` reads of a bucket open.

    It has more threads than that, which queue on the client's event loop. So a request goes out the
    moment that another is answered, and not once a thread has woken up.
    """
    shared = asyncio.Semaphore(limit)
    return ThreadPoolExecutor(2 * limit, "requests", setattr, (_thread, "turns", shared))


def turns() -> asyncio.Semaphore | None:
    """Returns what a read must hold while it is open, if this thread is of a `request_pool`."""
    return getattr(_thread, "turns", None)


def send_requests_to(pool: Executor) -> None:
    """Makes `each` use a `request_pool` whenever this thread calls it."""
    _thread.pool = pool


def each(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns `request` of each item: together if this thread has a pool, and else in turn."""
    pool = getattr(_thread, "pool", None)
    return list(pool.map(request, items) if pool else map(request, items))
