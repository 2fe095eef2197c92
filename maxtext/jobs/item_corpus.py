"""The base class of the corpora of `dpo` and `rl`, which yield single pairs or prompts."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxtext.configs import data_keys
from maxtext.data.batch import Batch
from maxtext.data.datasets import notes
from maxtext.data.datasets.items import Items
from maxtext.data.sources import Source
from maxtext.errors import UserError
from maxtext.jobs import caches
from maxtext.jobs.builders import data
from maxtext.jobs.corpus import Corpus


class ItemCorpus(Corpus[Items]):
    """A corpus of single records. They are packed into rows later, a step's at a time."""

    @abc.abstractmethod
    def decode(self, source: Source, document: np.ndarray, number: int) -> Any:
        """Returns the item of one of a source's documents."""

    def open_rows(self, source: Source, opened: caches.Opened, epochs: int) -> Items:
        c, name = self.config, data_keys.item_name(self.config)
        if not opened.cache.documents:
            causes = "; ".join(map(str, notes.separate(opened.cache.counts)[1])) or "it is empty"
            raise UserError(f"{source.name} has no {name} that can be used ({causes})")

        def decode(document: np.ndarray, number: int) -> Any:
            return self.decode(source, document, number)

        layout, side = data.layout(c, self.split), data.side(c, self.split)
        return Items(name, decode, opened.cache, layout, epochs, opened.index, side)

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        return Items.pack(rows, length)

    def warnings(self, rows: Items) -> list[str]:
        return list(map(str, rows.notes))
