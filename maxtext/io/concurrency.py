"""Lets code that makes many small requests to a bucket have them open together.

The code only says which requests are independent. How many may be open is up to whoever started
its thread, so that one limit holds over all the readers of all the sources of a batch.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_thread = threading.local()


def send_requests_to(pool: Executor) -> None:
    """Makes `each` use the pool whenever this thread calls it. The pool's size is the limit."""
    _thread.pool = pool


def each(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns `request` of each item: together if this thread has a pool, and else in turn."""
    pool = getattr(_thread, "pool", None)
    return list(pool.map(request, items) if pool else map(request, items))
