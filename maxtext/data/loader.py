"""Turns rows into batches on devices, ahead of the step. It uses threads only."""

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


def abstract_batch(empty: Batch, size: int, mesh: Mesh) -> Batch:
    """From a batch of no rows."""

    def like(field: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, *field.shape[1:]), field.dtype, sharding=_sharding(mesh))

    return jax.tree.map(like, empty)


def rows_by_process(size: int, mesh: Mesh) -> dict[int, list[int]]:
    """Each row of a batch, under the first process that holds it."""
    places: Any = _sharding(mesh).devices_indices_map((size,)).items()
    owners: dict[range, int] = {}
    for device, index in sorted(places, key=lambda place: place[0].process_index):
        owners.setdefault(range(size)[index[0]], device.process_index)
    held = collections.defaultdict[int, list[int]](list)
    for rows in sorted(owners, key=min):
        held[owners[rows]] += rows
    return dict(held)


def to_devices(read: Callable[[range], Batch], size: int, mesh: Mesh) -> Batch:
    """The one place where host rows become global arrays. Only this host's rows are read."""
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
    rows: Dataset
    batch_size: int  # Rows of one step, over all hosts.
    length: int
    mesh: Mesh
    workers: int = 1  # Batches in the making at one time.
    requests: int = 1  # Rows that each reads at one time; above 1 only where reads must wait.

    def batches_left(self, position: int) -> float:
        """The last of them may be short, and is then filled with empty rows."""
        left = max(0, self.rows.count - position)
        return left if left == float("inf") else -(-left // self.batch_size)

    def batches(self, position: int, count: int) -> Generator[Batch, None, None]:
        """Close the generator to stop its threads."""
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
