"""Where the tokens that are being decoded lie in a paged cache.

A layer's cache is a pool of pages of PAGE tokens. A row, which is a sequence being decoded, has a
table of its pages in order: its token at position p is in slot p % PAGE of page table[p // PAGE].
Rows may share full pages. Page 0 is a scrap page, to which padding and idle rows write. A page
need not be cleared before it is used again. All arrays here are int32, but for `Step.active`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from maxtext_kernels import masks

PAGE = 64


class CacheSize(NamedTuple):
    """The size of a cache. Layers with the same config share one, which has an axis of layers."""

    layers: int
    pages: int  # The scrap page included.
    rows: int  # For a layer that keeps a state for each row.


def abstract_pool(shape: Sequence[int], dtype: str, spec: jax.P) -> jax.ShapeDtypeStruct:
    """Returns the description of one array of a cache, sharded over the current mesh."""
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), spec)
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)


class Chunk(NamedTuple):
    """T tokens to prefill: pieces of prompts, one after another, and then padding.

    The first piece may continue positions[0] tokens that are in the cache. The others start at 0.

    Attributes:
      tokens: [T]. Any id in the vocabulary for padding.
      positions: [T], in each token's own row. 0 for padding.
      rows: [T], the row of each token. -1 for padding.
      pages: [T], the page that each token is written to. 0 for padding.
      first_table: [N], the page table of the first piece, with at least the pages of the tokens
        before it. Later entries may name any page. N is at least 1.
    """

    tokens: Any
    positions: Any
    rows: Any
    pages: Any
    first_table: Any

    @property
    def active(self) -> jax.Array:
        """bool [T], false for padding."""
        return self.rows >= 0

    @property
    def tables(self) -> jax.Array:
        """[T, more than N], the pages of each token's row, as far as the token's own."""
        count = len(self.tokens)
        index = jnp.arange(len(self.first_table) + count // PAGE + 1)
        # Where in the chunk the first token of each page is, if it is not before the chunk.
        at = (jnp.arange(count) - self.positions)[:, None] + PAGE * index
        cached = self.first_table.at[index].get(mode="clip")
        return jnp.where(at > -PAGE, self.pages[jnp.clip(at, 0, count - 1)], cached)

    def ends(self) -> jax.Array:
        """Returns [T]: for each token, the index in the chunk at which its piece ends."""
        return masks.packed(jnp.cumsum(self.positions == 0))


class Step(NamedTuple):
    """One new token for each of R rows.

    Attributes:
      positions: [R], of the new tokens. Each is the number of tokens that its row has cached.
      tables: [R, N], each row's pages, with the new token's. Later entries may name any page.
      active: bool [R]. The positions and tables of the other rows are not read.
    """

    positions: Any
    tables: Any
    active: Any

    @property
    def pages(self) -> jax.Array:
        """[R], the page that each token is written to."""
        own = self.tables[jnp.arange(len(self.tables)), self.positions // PAGE]
        return jnp.where(self.active, own, 0)


class Forks(NamedTuple):
    """F rows that each start as a copy of another. Each array is [F].

    A fork shares its source's full pages, and gets a copy of the last, partial one. To copy no
    page, copy page 0 to page 0; to copy no row, copy a row to itself. No target is also a source.
    """

    source_rows: Any
    target_rows: Any
    source_pages: Any
    target_pages: Any
