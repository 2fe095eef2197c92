"""Loaders whose batch size counts pairs or prompts, which are then packed into rows."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext.data.answers import AnswerLayout
from maxtext.data.batch import Batch
from maxtext.data.loader import Loader, to_devices


def on_devices(batch: Batch, mesh: Mesh) -> Batch:
    """Returns a whole batch that is on the host as global arrays."""

    def part(rows: range) -> Batch:
        return jax.tree.map(lambda x: x[rows.start : rows.stop], batch)

    return to_devices(part, len(batch.tokens), mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerLoader(Loader, abc.ABC):
    """Reads a data set with one item in each of its rows. `length` is the layout's longest.

    Every process reads all of a step's items, as they decide together how long its rows are.
    """

    layout: AnswerLayout
    longest_path: int  # The tokens of a prompt and one answer.

    @abc.abstractmethod
    def of_items(self, position: int, items: Sequence[Any]) -> Any:
        """Returns what a step is given for its items, the first of which is at `position`."""

    @property
    def batch_rows(self) -> int:
        return self.layout.rows

    @property
    def depth(self) -> int:
        return self.longest_path

    @property
    def has_one_shape(self) -> bool:
        return self.layout.length_for(1) == self.layout.longest

    def _empty_batch(self) -> Batch:
        return dataclasses.replace(self.layout, rows=1).pack([], self.length).batch

    def _rows_to_read(self) -> Sequence[int]:
        return range(self.batch_size)

    def _make_batch(self, position: int, read: Callable[[int], list[Any]]) -> Any:
        return self.of_items(position, [item for row in self._rows_to_read() for item in read(row)])
