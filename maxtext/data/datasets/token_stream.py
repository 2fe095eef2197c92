"""Rows of documents, for pre-training."""

import functools
import threading
from typing import Any

import numpy as np

from maxtext.data import shuffle
from maxtext.data.batch import pack_chains
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.datasets.layout import RowLayout
from maxtext.io import concurrency, storage

Chains = list[np.ndarray]
MAX_BLOCKS = 2**18  # Part of the stored format: it decides the order of a large corpus.
_LENGTHS_AT_A_TIME = 2**18
# A bucket's lengths stay in memory up to this number. Beyond it, a row has so few blocks that one
# more request for each does not matter.
_LENGTHS_KEPT = 2**22


class TokenStream:
    """A data set of documents laid end to end and cut into rows.

    Each epoch shuffles the documents, cuts that stream into rows, and shuffles the rows too, so
    that the pieces of a long document do not stay close.

    Beyond MAX_BLOCKS documents, short runs of neighbours are shuffled as one block. Memory, and the
    cost of reaching any row, are then the same for a corpus of any size.
    """

    def __init__(self, cache: TokenCache, layout: RowLayout, epochs: int) -> None:
        self.cache, self.layout = cache, layout
        self.pack = functools.partial(pack_chains, is_causal=not layout.packing)
        self._block_size = -(-cache.documents // MAX_BLOCKS)
        blocks = cache.summary(self._summary_name(), self._measure_blocks)
        self._first_token = np.concatenate([[0], np.cumsum(blocks["tokens"])])
        self._spans, self._lengths = blocks["spans"], blocks.get("lengths")
        self.targets = int(blocks["targets"])
        self.rows_per_epoch = -(-int(self._spans.sum()) // layout.length)
        self.count: float = self.rows_per_epoch * epochs
        self._plan, self._planning = functools.lru_cache(2)(self._make_plan), threading.Lock()

    @property
    def tokens_cut(self) -> int:
        """The number of tokens that truncation drops in each epoch."""
        return self.cache.tokens - self.cache.documents - self.targets

    @property
    def counts(self) -> dict[str, int]:
        """What was left out of the data, by its label in the log."""
        skipped, cut = self.cache.skipped, self.tokens_cut
        return {"empty documents skipped": skipped, "tokens cut by use_truncation": cut}

    def describe(self) -> str:
        """Returns the numbers of documents, tokens and rows, for the log."""
        cache, rows = self.cache, self.rows_per_epoch
        return f"{cache.documents:,} documents, {cache.tokens:,} tokens, {rows:,} rows an epoch"

    def identity(self) -> dict[str, Any]:
        """Returns what the rows depend on: the documents' tokens and the layout."""
        return {"documents": self.cache.documents, "tokens": self.cache.digest} | self.layout.keys()

    def row(self, index: int) -> Chains:
        """Returns the pieces of documents in one row. A piece of n + 1 tokens fills n slots."""
        epoch, index = self.layout.shuffled(index, self.rows_per_epoch)
        with self._planning:  # Else each thread would make a new epoch's plan.
            order, starts = self._plan(epoch)
        start, stop = index * self.layout.length, (index + 1) * self.layout.length
        first, last = np.searchsorted(starts, (start + 1, stop)).tolist()

        def read(at: int) -> Chains:
            offset = int(starts[at])
            return self._chains(int(order[at]), start - offset, stop - offset)

        pieces = concurrency.each(read, range(first - 1, last))
        return [chain for piece in pieces for chain in piece]

    def _summary_name(self) -> str:
        """Returns a name with all that `_measure_blocks` depends on, but for the documents."""
        layout, name = self.layout, f"blocks_of_{self._block_size}"
        name += "_packed" if layout.packing else "_unpacked"
        name += "_truncated" if layout.truncate else ""
        return name + (f"_{layout.length}" if layout.truncate or not layout.packing else "")

    def _measure_blocks(self) -> dict[str, np.ndarray]:
        """Returns the `tokens` and `spans` of each block, all `targets`, and any kept `lengths`."""
        cache, layout, size = self.cache, self.layout, self._block_size
        keeps = storage.is_remote(cache.folder) and size > 1 and cache.documents <= _LENGTHS_KEPT
        tokens, spans, kept, targets = [], [], [], 0
        for lengths in cache.all_lengths(size * max(1, _LENGTHS_AT_A_TIME // size)):
            slots, firsts = layout.slots(lengths), np.arange(0, len(lengths), size)
            tokens.append(np.add.reduceat(lengths, firsts, dtype=np.int64))
            spans.append(np.add.reduceat(layout.spans(slots), firsts))
            targets += int(slots.sum())
            kept += [lengths] if keeps else []
        arrays = {"tokens": tokens, "spans": spans, "lengths": kept}
        joined = {name: np.concatenate(pieces) for name, pieces in arrays.items() if pieces}
        return joined | {"targets": np.array(targets)}

    def _make_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the blocks in this epoch's order, and where each starts: both [blocks]."""
        order = np.arange(len(self._spans))
        if (seed := self.layout.shuffle_seed) is not None:
            order = shuffle.permutation(len(order), shuffle.make_key(seed, epoch, 0))
        spans = self._spans[order]
        return order, np.cumsum(spans) - spans

    def _chains(self, block: int, start: int, stop: int) -> Chains:
        """Returns a block's tokens between two slots, which count from the block's start."""
        token, end = self._first_token[block : block + 2].tolist()
        lengths = [end - token]
        if self._block_size > 1:
            first = block * self._block_size
            last = min(self.cache.documents, first + self._block_size)
            kept = self._lengths
            found = self.cache.read_lengths(first, last) if kept is None else kept[first:last]
            lengths = found.tolist()
        layout, bounds, at = self.layout, [], 0
        for length in lengths:
            slots = min(length - 1, layout.length) if layout.truncate else length - 1
            if at + slots > start:
                bounds.append((token + max(0, start - at), token + min(slots, stop - at) + 1))
            token, at = token + length, at + layout.spans(slots)
            if at >= stop:
                break
        base = bounds[0][0]
        tokens = self.cache.read_tokens(base, bounds[-1][1])  # One request, in a bucket.
        return [tokens[low - base : high - base] for low, high in bounds]
