"""Row r as a pure function of the data, the seed and r. The data position is then one number."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from maxtext.data import shuffle
from maxtext.data.batch import Batch, pack_chains
from maxtext.data.cache import TokenCache

Chains = list[np.ndarray]
MAX_BLOCKS = 2**18  # Part of the stored format: it decides the order of a large corpus.
_LENGTHS_AT_A_TIME = 2**18


class Rows(Protocol):
    count: float  # Infinite if they never end.

    def row(self, index: int) -> list[Any]: ...

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch: ...

    def identity(self) -> dict[str, Any]:
        """All that the rows depend on, as JSON. A saved position holds only while it is equal."""
        ...


@dataclasses.dataclass(frozen=True)
class Layout:
    length: int
    packing: bool = True
    truncate: bool = False
    shuffle_seed: int | None = None  # None: the files' own order.

    def keys(self) -> dict[str, Any]:
        return {
            "max_target_length": self.length,
            "packing": self.packing,
            "use_truncation": self.truncate,
            "data_shuffle_seed": self.shuffle_seed,
        }

    def dealt(self, index: int, rows_per_epoch: int) -> tuple[int, int]:
        """The epoch of the run's row, and which of that epoch's rows it is."""
        epoch, index = divmod(index, rows_per_epoch)
        if (seed := self.shuffle_seed) is None:
            return epoch, index
        return epoch, shuffle.permute(index, rows_per_epoch, shuffle.make_key(seed, epoch, 1))

    def slots(self, lengths: np.ndarray) -> np.ndarray:
        """How many targets each document gives."""
        slots = lengths.astype(np.int64) - 1
        return np.minimum(slots, self.length) if self.truncate else slots

    def spans(self, slots: Any) -> Any:
        """How much of the stream they take: without packing, whole rows."""
        return slots if self.packing else -(-slots // self.length) * self.length


class TokenStream:
    """Each epoch lays the documents end to end in a new order, cuts that stream into rows, and
    deals the rows out in a new order too, so that the pieces of a long document do not stay close.

    Beyond MAX_BLOCKS documents, short runs of neighbours move as one block. Memory, and the cost
    of reaching any row, are then the same for a corpus of any size.
    """

    pack = staticmethod(pack_chains)

    def __init__(self, cache: TokenCache, layout: Layout, epochs: int) -> None:
        self.cache, self.layout = cache, layout
        self._block_size = block_size = -(-cache.documents // MAX_BLOCKS)
        tokens, spans, self.targets = [], [], 0
        for lengths in cache.all_lengths(block_size * max(1, _LENGTHS_AT_A_TIME // block_size)):
            slots, firsts = layout.slots(lengths), np.arange(0, len(lengths), block_size)
            tokens.append(np.add.reduceat(lengths, firsts, dtype=np.int64))
            spans.append(np.add.reduceat(layout.spans(slots), firsts))
            self.targets += int(slots.sum())
        self._first_token = np.cumsum(np.concatenate([[0], *tokens]))
        self._spans = np.concatenate(spans)
        self.rows_per_epoch = -(-int(self._spans.sum()) // layout.length)
        self.count: float = self.rows_per_epoch * epochs
        self._plan = functools.lru_cache(2)(self._make_plan)

    @property
    def tokens_cut(self) -> int:
        return self.cache.tokens - self.cache.documents - self.targets

    @property
    def counts(self) -> dict[str, int]:
        skipped, cut = self.cache.skipped, self.tokens_cut
        return {"empty documents skipped": skipped, "tokens cut by use_truncation": cut}

    def describe(self) -> str:
        cache, rows = self.cache, self.rows_per_epoch
        return f"{cache.documents:,} documents, {cache.tokens:,} tokens, {rows:,} rows an epoch"

    def identity(self) -> dict[str, Any]:
        return {"documents": self.cache.documents, "tokens": self.cache.digest} | self.layout.keys()

    def row(self, index: int) -> Chains:
        epoch, index = self.layout.dealt(index, self.rows_per_epoch)
        order, starts = self._plan(epoch)
        start, stop = index * self.layout.length, (index + 1) * self.layout.length
        first, last = np.searchsorted(starts, (start + 1, stop)).tolist()
        chains = []
        for block, at in zip(*(x[first - 1 : last].tolist() for x in (order, starts)), strict=True):
            chains += self._chains(block, start - at, stop - at)
        return chains

    def _make_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in this epoch's order, and where each starts in the stream."""
        order = np.arange(len(self._spans))
        if (seed := self.layout.shuffle_seed) is not None:
            order = shuffle.permutation(len(order), shuffle.make_key(seed, epoch, 0))
        spans = self._spans[order]
        return order, np.cumsum(spans) - spans

    def _chains(self, block: int, start: int, stop: int) -> Chains:
        """What lies between two places of the stream, counted from the start of the block."""
        token, end = self._first_token[block : block + 2].tolist()
        lengths = [end - token]
        if self._block_size > 1:
            first = block * self._block_size
            last = min(self.cache.documents, first + self._block_size)
            lengths = self.cache.read_lengths(first, last).tolist()
        layout, bounds, at = self.layout, [], 0
        for length in lengths:
            slots = min(length - 1, layout.length) if layout.truncate else length - 1
            if at + slots > start:
                bounds.append((token + max(0, start - at), token + min(slots, stop - at) + 1))
            token, at = token + length, at + layout.spans(slots)
            if at >= stop:
                break
        base = bounds[0][0]
        tokens = self.cache.read_tokens(base, bounds[-1][1])  # One read: it may be a request.
        return [tokens[low - base : high - base] for low, high in bounds]


class Mixture:
    """Interleaves rows evenly by weight, and ends where the first of its sources would run out."""

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self._sources, self.pack = sources, sources[0].pack
        exact = [Fraction(str(weight)) for weight in weights]
        self._weights = [weight / sum(exact) for weight in exact]
        # Each source takes its share of the rows that those before it left over.
        self._shares = [weight / sum(exact[i:]) for i, weight in enumerate(exact)]
        self.count = math.inf
        for source, share in reversed(list(zip(sources, self._shares, strict=True))):
            # The greatest n with floor(n * share) rows here and the rest among the later ones.
            own = math.ceil((Fraction(source.count) + 1) / share) - 1
            self.count = own if share == 1 else min(own, math.floor(self.count / (1 - share)))

    def identity(self) -> dict[str, Any]:
        parts = [source.identity() for source in self._sources]
        merged = {key: [part[key] for part in parts] for key in parts[0]}
        return merged | {"weights": list(map(str, self._weights))}

    def row(self, index: int) -> list[Any]:
        for source, share in zip(self._sources, self._shares, strict=True):
            taken = math.floor(index * share)
            if math.floor((index + 1) * share) > taken:
                return source.row(taken)
            index -= taken
        raise AssertionError("the last share is 1")


@dataclasses.dataclass
class Synthetic:
    """Uniform random ids. As in MaxText, every step gets the same batch."""

    batch_size: int
    length: int
    vocab_size: int
    seed: int
    count: float = math.inf
    pack = staticmethod(pack_chains)

    def identity(self) -> dict[str, Any]:
        return {"dataset_type": "synthetic"}

    def row(self, index: int) -> Chains:
        key = np.uint64(shuffle.make_key(self.seed, index % self.batch_size))
        return [shuffle.mix(np.arange(self.length + 1, dtype=np.uint64) ^ key) % self.vocab_size]
