"""Turns a data set's rows into batches on devices, ahead of the step, on threads."""

import collections
import dataclasses
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.parallel.axes import ROWS


def _sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS))


def rows_by_process(size: int, mesh: Mesh) -> dict[int, list[int]]:
    """Returns the row indices of a batch by process. A replicated row goes to its first holder."""
    places: Any = _sharding(mesh).devices_indices_map((size,)).items()
    owners: dict[range, int] = {}
    for device, index in sorted(places, key=lambda place: place[0].process_index):
        owners.setdefault(range(size)[index[0]], device.process_index)
    held = collections.defaultdict[int, list[int]](list)
    for rows in sorted(owners, key=min):
        held[owners[rows]] += rows
    return dict(held)


def to_devices(read: Callable[[range], Batch], size: int, mesh: Mesh) -> Batch:
    """Returns a batch of global arrays, [size, ...], sharded by rows over the mesh.

    `read` returns a range of the batch's rows on the host. It is called only for the rows of this
    host's devices.
    """
    sharding = _sharding(mesh)

    def rows_of(index: Any) -> range:
        return range(size)[index[0]]

    held = set(map(rows_of, sharding.addressable_devices_indices_map((size,)).values()))
    parts = {rows: read(rows) for rows in held}

    def assemble(*fields: jax.Array) -> jax.Array:
        by_rows = dict(zip(parts, fields, strict=True))
        shape = (size, *fields[0].shape[1:])
        return jax.make_array_from_callback(shape, sharding, lambda at: by_rows[rows_of(at)])

    return jax.tree.map(assemble, *parts.values())


@dataclasses.dataclass(frozen=True)
class Loader:
    """Reads batches of [batch_size, length] from any position of a data set."""

    rows: Dataset
    batch_size: int  # Rows of one step, over all hosts.
    length: int
    mesh: Mesh
    workers: int = 1  # Batches that are prepared concurrently.
    requests: int = 1  # Rows that each worker reads concurrently; above 1 only for buckets.

    def abstract_batch(self) -> Batch:
        """Returns the shapes, dtypes and shardings of a batch."""

        def like(field: Any) -> jax.ShapeDtypeStruct:
            shape = self.batch_size, *field.shape[1:]
            return jax.ShapeDtypeStruct(shape, field.dtype, sharding=_sharding(self.mesh))

        return jax.tree.map(like, self.rows.pack([], self.length))

    def batches_left(self, position: int) -> float:
        """Returns how many batches follow row `position`; `math.inf` if the data never ends.

        The last of them may be short, and is then filled with padding rows.
        """
        left = max(0, self.rows.count - position)
        return left if left == float("inf") else -(-left // self.batch_size)

    def batches(self, position: int, count: int) -> Generator[Batch, None, None]:
        """Yields `count` batches from row `position` on. Closing it stops its threads."""
        with ThreadPoolExecutor(self.workers * self.requests, "rows") as readers:
            workers = ThreadPoolExecutor(self.workers, "batches")
            read_all = readers.map if self.requests > 1 else map

            def load(first: int) -> Batch:
                def read(rows: Sequence[int]) -> Batch:
                    contents = read_all(self._row, [first + row for row in rows])
                    return self.rows.pack(list(contents), self.length)

                return to_devices(read, self.batch_size, self.mesh)

            try:
                pending: collections.deque = collections.deque()
                for index in range(count):
                    pending.append(workers.submit(load, position + index * self.batch_size))
                    if len(pending) > self.workers + 1:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                workers.shutdown(cancel_futures=True)

    def _row(self, index: int) -> list[Any]:
        return self.rows.row(index) if index < self.rows.count else []
