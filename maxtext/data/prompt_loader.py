"""The order of RL's prompts, and the loader that yields a step's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from maxtext.data import shuffle
from maxtext.data.answer_loader import AnswerLoader
from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.data.datasets.prompts import Prompt

_PURPOSE = 3  # Tells this use of the seed from the others.


@dataclasses.dataclass(frozen=True)
class PromptOrder:
    """A data set that takes a range of prompts, and repeats it for epochs and for iterations.

    Attributes:
      prompts: one epoch of all of them.
      first, stop: the range that is taken, as far as there are prompts.
      share: only so much of that range is taken.
      epochs: passes over that range. Later ones are shuffled anew, if there is a `seed`.
      batch_size: the prompts of a step.
      iterations: the steps on each batch.
    """

    prompts: Dataset
    first: int
    stop: float
    share: float = 1.0
    epochs: int = 1
    seed: int | None = None
    batch_size: int = 1
    iterations: int = 1

    @property
    def size(self) -> int:
        """The prompts in an epoch."""
        return int(max(0, min(self.stop, self.prompts.count) - self.first) * self.share + 1e-9)

    @property
    def count(self) -> float:
        """See `Dataset.count`. A short last batch that is repeated has empty rows."""
        total = self.size * self.epochs
        return (
            total if self.iterations == 1 else (total + -total % self.batch_size) * self.iterations
        )

    def row(self, index: int) -> list[Any]:
        """See `Dataset.row`."""
        step, offset = divmod(index, self.batch_size)
        epoch, index = divmod(step // self.iterations * self.batch_size + offset, self.size)
        if epoch and self.seed is not None:
            index = shuffle.permute(index, self.size, shuffle.make_key(self.seed, epoch, _PURPOSE))
        return self.prompts.row(self.first + index) if epoch < self.epochs else []

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        """See `Dataset.pack`."""
        return self.prompts.pack(rows, length)

    def identity(self) -> dict[str, Any]:
        """See `Dataset.identity`. The range's end is left out, so that a run can be extended."""
        own = {"test_batch_start_index": self.first, "rl.num_iterations": self.iterations}
        if self.iterations > 1:  # The rows of a batch are then repeated together.
            own["batch_size"] = self.batch_size
        return self.prompts.identity() | own


class Prompts(NamedTuple):
    """A step's prompts, their position in the data, and how many steps have had them before."""

    items: Sequence[Prompt]
    position: int
    iteration: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptLoader(AnswerLoader):
    """Yields each step's `Prompts`, on the host.

    Its layout describes the batch that the rollouts of those prompts will make.
    """

    iterations: int = 1

    def of_items(self, position: int, items: Sequence[Prompt]) -> Prompts:
        return Prompts(items, position, position // self.batch_size % self.iterations)
