"""Packs prompts into the chunks that are prefilled: short ones together, long ones in parts."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtext.inference.capacity import Capacity
from maxtext.inference.decoder import PAGE, Chunk


class Piece(NamedTuple):
    """A part of one row's prompt that is to be prefilled: tokens[start:end].

    The tokens before `start` are in the cache already. `pages` is the row's page table.
    """

    tokens: Sequence[int]
    start: int
    end: int
    row: int
    pages: Sequence[int]


def pack(pieces: Iterable[Piece], capacity: Capacity) -> Iterator[Chunk]:
    """Yields the chunks that prefill the pieces.

    They must be run in this order, as a chunk may read pages that an earlier one fills.
    """
    runs: list[collections.deque[Piece]] = []
    for piece in (piece for piece in pieces if piece.start < piece.end):
        if piece.start or not runs:  # Only the first piece of a chunk sees the cache.
            runs.append(collections.deque())
        runs[-1].append(piece)
    for run in runs:
        for length in capacity.chunks_for(sum(piece.end - piece.start for piece in run)):
            yield _chunk(_take(run, length), length, capacity.row_pages)


def _take(run: collections.deque[Piece], room: int) -> list[Piece]:
    """Removes and returns the first `room` tokens of the pieces, and cuts a piece if it must."""
    taken = []
    while run and room:
        piece = run.popleft()
        end = min(piece.end, piece.start + room)
        taken.append(piece._replace(end=end))
        if end < piece.end:
            run.appendleft(piece._replace(start=end))
        room -= end - piece.start
    return taken


def _chunk(pieces: Sequence[Piece], length: int, row_pages: int) -> Chunk:
    tokens, positions, pages = np.zeros((3, length), np.int32)
    rows, at = np.full(length, -1, np.int32), 0
    for piece in pieces:
        slots = slice(at, at + piece.end - piece.start)
        tokens[slots], rows[slots] = piece.tokens[piece.start : piece.end], piece.row
        positions[slots] = np.arange(piece.start, piece.end)
        pages[slots], at = np.take(piece.pages, positions[slots] // PAGE), slots.stop
    first_table = np.zeros(row_pages, np.int32)
    first_table[: len(pieces[0].pages)] = pieces[0].pages
    return Chunk(tokens, positions, rows, pages, first_table)
