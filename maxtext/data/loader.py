"""Reads a data set's rows on background threads, and puts them on the devices as batches.

A position in the data is the number of rows before it. Each process reads only the rows that its
own devices hold.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.io import concurrency
from maxtext.parallel.axes import ROWS


def _sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS))


def rows_by_process(size: int, mesh: Mesh) -> dict[int, list[int]]:
    """Returns the indices of each process's rows in a batch. A replicated row is listed once."""
    places: Any = _sharding(mesh).devices_indices_map((size,)).items()
    owners: dict[range, int] = {}
    for device, index in sorted(places, key=lambda place: place[0].process_index):
        owners.setdefault(range(size)[index[0]], device.process_index)
    held = collections.defaultdict[int, list[int]](list)
    for rows in sorted(owners, key=min):
        held[owners[rows]] += rows
    return dict(held)


def _own_rows(size: int, mesh: Mesh) -> list[range]:
    """Returns each range of a batch's rows that this host's devices hold, once and in order."""
    places: Any = _sharding(mesh).addressable_devices_indices_map((size,)).values()
    return sorted({range(size)[index[0]] for index in places}, key=min)


def to_devices(read: Callable[[range], Batch], size: int, mesh: Mesh) -> Batch:
    """Returns a batch of global arrays, [size, ...], sharded by rows over the mesh.

    `read` returns a range of the batch's rows on the host. It is called only for the rows of this
    host's devices.
    """
    sharding = _sharding(mesh)

    def rows_of(index: Any) -> range:
        return range(size)[index[0]]

    parts = {rows: read(rows) for rows in _own_rows(size, mesh)}

    def assemble(*fields: jax.Array) -> jax.Array:
        by_rows = dict(zip(parts, fields, strict=True))
        shape = (size, *fields[0].shape[1:])
        return jax.make_array_from_callback(shape, sharding, lambda at: by_rows[rows_of(at)])

    return jax.tree.map(assemble, *parts.values())


@dataclasses.dataclass(frozen=True)
class Loader:
    """Reads batches of [batch_size, length] from any position of a data set.

    Its subclasses, for streaming, `dpo` and `rl`, override the members that look trivial here.
    """

    rows: Dataset
    batch_size: int  # Rows of one step, over all hosts.
    length: int
    mesh: Mesh
    workers: int = 1  # Batches that are prepared concurrently.
    requests: int = 1  # Concurrent reads from a bucket, per worker. 1 for local data.

    @property
    def batch_rows(self) -> int:
        """The rows of a batch on the devices. In `dpo` and `rl` this is not `batch_size`."""
        return self.batch_size

    @property
    def depth(self) -> int:
        """The length of the longest sequence that a row can hold, from a root to a leaf."""
        return self.length

    @property
    def has_one_shape(self) -> bool:
        """Whether every batch has rows of `length`. Otherwise `length` is only the maximum."""
        return True

    def abstract_batch(self) -> Batch:
        """Returns the shapes, dtypes and shardings of the largest batch."""

        def like(field: Any) -> jax.ShapeDtypeStruct:
            shape = self.batch_rows, *field.shape[1:]
            return jax.ShapeDtypeStruct(shape, field.dtype, sharding=_sharding(self.mesh))

        return jax.tree.map(like, self._empty_batch())

    def bookmarks(self, position: int) -> list[dict[str, Any]]:
        """Returns what a checkpoint needs to resume at this row. Only streamed data needs any."""
        return []

    def go_to(self, bookmarks: list[dict[str, Any]]) -> None:
        """Restores the result of `bookmarks` in a resumed run. Call it before reading any row."""

    def changed_files(self, identity: Mapping[str, Any]) -> str:
        """Describes the files that changed since `identity` was recorded, or returns ""."""
        return ""

    def batches_left(self, position: int) -> float:
        """Returns how many batches follow row `position`; `math.inf` if the data never ends.

        The last of them may be short, and is then filled with padding rows.
        """
        left = max(0, self.rows.count - position)
        return left if left == float("inf") else -(-left // self.batch_size)

    def batches(self, position: int, count: int) -> Generator[Batch, None, None]:
        """Yields `count` batches from row `position` on. Closing it stops its threads."""
        workers = ThreadPoolExecutor(self.workers, "batches")
        # A row's thread hands the row's requests to a pool that all rows share, and waits.
        limit = self.workers * self.requests
        requests = concurrency.request_pool(limit)
        readers = ThreadPoolExecutor(limit, "rows", concurrency.send_requests_to, (requests,))
        own = self._rows_to_read()

        def begin(first: int) -> Future[Batch]:
            # Start reading from a bucket at once, so that requests do not pause between batches.
            rows: dict[int, Callable[[], list[Any]]] = {}
            for row in own:
                read = functools.partial(self._row, first + row)
                rows[row] = readers.submit(read).result if self.requests > 1 else read
            return workers.submit(self._make_batch, first, lambda row: rows[row]())

        later = (begin(position + index * self.batch_size) for index in range(count))
        try:
            # Start the first batch alone, so that later ones do not slow it down.
            pending = collections.deque(itertools.islice(later, 1))
            while pending:
                batch = pending.popleft().result()
                pending.extend(itertools.islice(later, self.workers + 1 - len(pending)))
                yield batch
        finally:
            for wait, pool in itertools.product((False, True), (workers, readers, requests)):
                pool.shutdown(wait, cancel_futures=True)

    def first_batch_again(self, count: int) -> Generator[Batch, None, None]:
        """Yields the data's first batch `count` times. It is read once, and stays on devices."""
        (batch,) = self.batches(0, 1)
        yield from itertools.repeat(batch, count)

    def _empty_batch(self) -> Batch:
        return self.rows.pack([], self.length)

    def _rows_to_read(self) -> Sequence[int]:
        """Returns the indices within a batch of the rows that this process reads."""
        return list(itertools.chain(*_own_rows(self.batch_size, self.mesh)))

    def _make_batch(self, position: int, read: Callable[[int], list[Any]]) -> Batch:
        """Returns the batch at a position of the data. `read(i)` returns the batch's row i."""

        def pack(wanted: range) -> Batch:
            return self.rows.pack(list(map(read, wanted)), self.length)

        return to_devices(pack, self.batch_size, self.mesh)

    def _row(self, index: int) -> list[Any]:
        return self.rows.row(index) if index < self.rows.count else []
