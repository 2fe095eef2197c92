"""Packs prompts into the chunks that are prefilled: short ones together, long ones in parts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtext.inference.capacity import Capacity
from maxtext.inference.decoder import PAGE, Chunk


class Piece(NamedTuple):
    """The tokens[start:end] of one row, which has those before `start` in its `pages` already."""

    tokens: Sequence[int]
    start: int
    end: int
    row: int
    pages: Sequence[int]


def pack(pieces: Iterable[Piece], capacity: Capacity) -> Iterator[Chunk]:
    """Yields the pieces' chunks in order, so one may continue pages that an earlier one fills."""
    packed, room = list[Piece](), capacity.chunk
    for piece in pieces:
        while piece.start < piece.end:
            if packed and (piece.start or not room):  # Only a chunk's first piece sees the cache.
                yield _chunk(packed, capacity)
                packed, room = [], capacity.chunk
            end = min(piece.end, piece.start + room)
            packed.append(piece._replace(end=end))
            room, piece = room - (end - piece.start), piece._replace(start=end)
    if packed:
        yield _chunk(packed, capacity)


def page_table(pages: Sequence[int], length: int) -> np.ndarray:
    """Returns a row's pages as int32 [length], padded with the scrap page."""
    table = np.zeros(length, np.int32)
    table[: len(pages)] = pages
    return table


def _chunk(pieces: Sequence[Piece], capacity: Capacity) -> Chunk:
    length = capacity.chunk_for(sum(piece.end - piece.start for piece in pieces))
    tokens, positions, pages = np.zeros((3, length), np.int32)
    rows, at = np.full(length, -1, np.int32), 0
    for piece in pieces:
        slots = slice(at, at + piece.end - piece.start)
        tokens[slots], rows[slots] = piece.tokens[piece.start : piece.end], piece.row
        positions[slots] = np.arange(piece.start, piece.end)
        pages[slots], at = np.take(piece.pages, positions[slots] // PAGE), slots.stop
    return Chunk(tokens, positions, rows, pages, page_table(pieces[0].pages, capacity.row_pages))
