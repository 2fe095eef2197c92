"""The pre-training data set: finds the tokens of any row in a cache of tokenised documents.

A slot is one position in a row. A document of n + 1 tokens fills n slots, since its last token is
only a target. A block is a few neighbouring documents that are shuffled as one, and its span is the
slots that it takes, with any padding. A side is the training or the held-out part of the documents,
under eval_fraction.
"""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from maxtext.data import shuffle
from maxtext.data.batch import pack_chains
from maxtext.data.cache.token_cache import TokenCache, regrouped
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.split import Side
from maxtext.io import concurrency, storage

Chains = list[np.ndarray]
MAX_BLOCKS = 2**18  # Part of the stored format: it decides the order of a large corpus.
_LENGTHS_AT_A_TIME = 2**18
# For a cache in a bucket, keep the lengths of up to this many documents in memory. With more, a
# row has so few blocks that one more request for each does not matter.
_LENGTHS_KEPT = 2**22
# If more tokens than this belong to the other side, read around them with two requests.
_GAP_TOKENS = 2**16


class TokenStream:
    """A data set of documents that are concatenated and then cut into rows.

    Each epoch shuffles the documents, cuts that stream into rows, and shuffles the rows too, so
    that the pieces of a long document do not stay close.

    With more than MAX_BLOCKS documents, neighbours are shuffled together as one block. The memory
    and the time to reach a row then do not grow with the corpus.

    With a `side`, the documents of the other side are skipped. That needs the cache's `index`,
    which holds a hash of each document.

    Attributes:
      items, tokens: The number of its documents, and of their tokens.
    """

    def __init__(
        self,
        cache: TokenCache,
        layout: RowLayout,
        epochs: int,
        index: TokenCache | None = None,
        side: Side | None = None,
    ) -> None:
        self.cache, self.layout, self.index, self.side = cache, layout, index, side
        self.pack = functools.partial(pack_chains, is_causal=not layout.packing)
        self._block_size = -(-cache.documents // MAX_BLOCKS)
        blocks = cache.summary(self._summary_name(), self._measure_blocks)
        self._first_token = np.concatenate([[0], np.cumsum(blocks["tokens"])])
        self._spans, self._lengths = blocks["spans"], blocks.get("lengths")
        self._is_ours, self.targets = blocks.get("is_ours"), int(blocks["targets"])
        sums: list[int] = blocks["sums"].tolist() if side else [cache.documents, cache.tokens, 0]
        self.items, self.tokens, self._hash_sum = sums
        self.rows_per_epoch = -(-int(self._spans.sum()) // layout.length)
        self.count: float = self.rows_per_epoch * epochs
        self._plan, self._planning = functools.lru_cache(2)(self._make_plan), threading.Lock()

    @property
    def tokens_cut(self) -> int:
        """The number of tokens that truncation drops in each epoch."""
        return self.tokens - self.items - self.targets

    @property
    def counts(self) -> dict[str, int]:
        """How much of the data was left out, by the label that the log gives it."""
        return {
            "empty documents skipped": self.skipped,
            "tokens cut by use_truncation": self.tokens_cut,
        }

    @property
    def skipped(self) -> int:
        """The number of empty documents. Only the training side reports them."""
        return 0 if self.side and self.side.is_held_out else self.cache.skipped

    def describe(self) -> str:
        """Returns the numbers of documents, tokens and rows, for the log."""
        rows = self.rows_per_epoch
        return f"{self.items:,} documents, {self.tokens:,} tokens, {rows:,} rows an epoch"

    def identity(self) -> dict[str, Any]:
        """Returns what the rows depend on: the documents' tokens, the layout and any split."""
        whole = {
            "documents": self.cache.documents,
            "tokens": self.cache.digest,
        } | self.layout.keys()
        return self.side.identity(whole, self._hash_sum) if self.side else whole

    def all_lengths(self) -> Iterator[np.ndarray]:
        """Yields the lengths of its documents, in tokens."""
        for lengths, hashes in self._documents(_LENGTHS_AT_A_TIME):
            yield lengths[self.side.holds(hashes)] if self.side else lengths

    def row(self, index: int) -> Chains:
        """Returns the pieces of documents in one row. A piece of n + 1 tokens fills n slots."""
        epoch, index = self.layout.shuffled(index, self.rows_per_epoch)
        with self._planning:  # So that only one thread computes a new epoch's order.
            order, starts = self._plan(epoch)
        start, stop = index * self.layout.length, (index + 1) * self.layout.length
        first, last = np.searchsorted(starts, (start + 1, stop)).tolist()

        def read(at: int) -> Chains:
            offset = int(starts[at])
            return self._chains(int(order[at]), start - offset, stop - offset)

        pieces = concurrency.each(read, range(first - 1, last))
        return [chain for piece in pieces for chain in piece]

    def _summary_name(self) -> str:
        """Returns the name under which the cache stores the result of `_measure_blocks`."""
        layout, name = self.layout, f"blocks_of_{self._block_size}"
        name += "_packed" if layout.packing else "_unpacked"
        name += "_truncated" if layout.truncate else ""
        name += f"_{self.side.name}_{self.index.digest}" if self.side and self.index else ""
        return name + (f"_{layout.length}" if layout.truncate or not layout.packing else "")

    def _documents(self, at_a_time: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the lengths of all the cache's documents, with their hashes if there is a side."""
        lengths = self.cache.all_lengths(at_a_time)
        if self.side and self.index:
            hashes = regrouped(self.index.tokens_by_part(), at_a_time)
            return zip(lengths, hashes, strict=True)
        return ((own, own[:0]) for own in lengths)

    def _measure_blocks(self) -> dict[str, np.ndarray]:
        """Reads all the documents' lengths once, and returns these arrays by name.

        Returns:
          tokens, spans: The number of tokens and of slots in each block.
          targets: The total number of tokens that are predicted.
          lengths: Each document's length, if those are kept in memory.
          is_ours: Likewise, whether each document is on this side. Only with a side.
          sums: This side's documents and tokens, and the sum of all hashes. Only with a side.
        """
        cache, layout, size = self.cache, self.layout, self._block_size
        keeps = storage.is_remote(cache.folder) and size > 1 and cache.documents <= _LENGTHS_KEPT
        tokens, spans, kept, sides, targets, sums = [], [], [], [], 0, np.zeros(3, np.uint64)
        for lengths, hashes in self._documents(size * max(1, _LENGTHS_AT_A_TIME // size)):
            slots, firsts = layout.slots(lengths), np.arange(0, len(lengths), size)
            if self.side:
                slots *= (is_ours := self.side.holds(hashes))
                sums += [own.sum(dtype=np.uint64) for own in (is_ours, lengths[is_ours], hashes)]
                sides += [is_ours] if keeps else []
            tokens.append(np.add.reduceat(lengths, firsts, dtype=np.int64))
            spans.append(np.add.reduceat(layout.spans(slots), firsts))
            targets += int(slots.sum())
            kept += [lengths] if keeps else []
        arrays = {"tokens": tokens, "spans": spans, "lengths": kept, "is_ours": sides}
        joined = {name: np.concatenate(pieces) for name, pieces in arrays.items() if pieces}
        return joined | {"targets": np.array(targets)} | ({"sums": sums} if self.side else {})

    def _make_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the blocks in this epoch's order, and the slot at which each of them starts."""
        order = np.flatnonzero(self._spans)
        if (seed := self.layout.shuffle_seed) is not None:
            order = order[shuffle.permutation(len(order), shuffle.make_key(seed, epoch, 0))]
        spans = self._spans[order]
        return order, np.cumsum(spans) - spans

    def _chains(self, block: int, start: int, stop: int) -> Chains:
        """Returns the pieces of a block's documents from slot `start` to `stop` of the block."""
        token, end = self._first_token[block : block + 2].tolist()
        documents = self._block(block) if self._block_size > 1 else [(end - token, True)]
        layout, at = self.layout, 0
        reads: list[list[tuple[int, int]]] = []
        for length, is_ours in documents:
            slots = is_ours * (min(length - 1, layout.length) if layout.truncate else length - 1)
            if is_ours and at + slots > start:
                if not reads or (self.side and token - reads[-1][-1][1] > _GAP_TOKENS):
                    reads.append([])
                reads[-1].append((token + max(0, start - at), token + min(slots, stop - at) + 1))
            token, at = token + length, at + layout.spans(slots)
            if at >= stop:
                break
        return [chain for bounds in reads for chain in self._read(bounds)]

    def _block(self, block: int) -> Iterable[tuple[int, bool]]:
        """Returns the length of each document in a block, with whether it is on our side."""
        first = block * self._block_size
        last, kept = min(self.cache.documents, first + self._block_size), self._lengths
        lengths = self.cache.read_lengths(first, last) if kept is None else kept[first:last]
        if not (self.side and self.index):
            return zip(lengths.tolist(), itertools.repeat(True))
        if self._is_ours is None:
            is_ours = self.side.holds(self.index.read_tokens(first, last))
        else:
            is_ours = self._is_ours[first:last]
        return zip(lengths.tolist(), is_ours.tolist(), strict=True)

    def _read(self, bounds: list[tuple[int, int]]) -> Chains:
        base = bounds[0][0]
        tokens = self.cache.read_tokens(base, bounds[-1][1])  # One request, in a bucket.
        return [tokens[low - base : high - base] for low, high in bounds]
