"""Reads a row that is already tokenised: ours, with parents and weights, or transformers'."""

from typing import Any

import numpy as np

from maxtext.data import trees
from maxtext.data.conversations import cells
from maxtext.data.conversations.layouts import Row, TokenIds
from maxtext.errors import shorten

_COMPLETION_MASKS = (
    *("completion_mask", "loss_mask"),
    *("assistant_masks", "assistant_mask", "assistant_tokens_mask"),
)


def read(row: Row, content: TokenIds, completion_only: bool) -> trees.Forest:
    """Returns the forest of a row's ids and of its other columns, or raises ValueError."""
    parents, weights = _values(row, "parents"), _values(row, "weights")
    item = trees.checked_forest(content.ids, parents, weights, content.column)
    count, trained = len(item.tokens), item.weights > 0
    segments = _numbers(row, "attention_mask", count, least=0)
    kept = np.ones(count, bool) if segments is None else segments > 0
    if (labels := _numbers(row, "labels", count, least=-(2**31))) is not None:
        _require_unshifted(labels, item.tokens, kept)
        trained &= labels >= 0
    for name in _COMPLETION_MASKS:
        mask = _numbers(row, name, count, least=0)
        if mask is not None and (completion_only or name == "loss_mask"):
            trained &= mask > 0
    masked = item.weights * trained
    if parents is not None:
        if not kept.all():
            raise ValueError('a row with "parents" cannot be padded by "attention_mask"')
        return item._replace(weights=masked)
    # Where several examples were packed into the row, each becomes a chain of its own.
    is_root = _starts(row, count)[kept]
    if segments is not None:
        is_root |= np.diff(segments[kept], prepend=0) != 0
    is_root[:1] = True
    chains = np.where(is_root, -1, np.arange(len(is_root)) - 1).astype(np.int32)
    return trees.forest(item.tokens[kept], chains, masked[kept])


def _values(row: Row, column: str) -> Any:
    value = cells.decoded(row.take(column))
    return None if cells.is_missing(value) else value


def _numbers(row: Row, column: str, count: int | None, least: int) -> np.ndarray | None:
    """Returns a column of `count` whole numbers, or None if the row has none."""
    if (values := _values(row, column)) is None:
        return None
    if not (
        isinstance(values, list)
        and count in (None, len(values))
        and all(isinstance(x, int | float) and least <= x < 2**31 and x == int(x) for x in values)
    ):
        wanted = f"one whole number for each of {count} tokens" if count else "whole numbers"
        raise ValueError(f'"{column}" must list {wanted}, not {shorten(values)}')
    return np.array(values, np.int64)


def _require_unshifted(labels: np.ndarray, tokens: np.ndarray, kept: np.ndarray) -> None:
    for index in np.flatnonzero((labels >= 0) & (labels != tokens) & kept)[:1]:
        raise ValueError(
            f'"labels" has {labels[index]} at index {index}, where the token is {tokens[index]}. '
            "As in transformers, each label must be its own token or -100, and not be shifted"
        )


def _starts(row: Row, count: int) -> np.ndarray:
    """Returns whether each token starts an example, by "position_ids" or TRL's "seq_lengths"."""
    positions = _numbers(row, "position_ids", count, least=0)
    starts = np.zeros(count, bool) if positions is None else positions == 0
    if (lengths := _numbers(row, "seq_lengths", None, least=1)) is not None:
        if lengths.sum() > count:
            raise ValueError(f'"seq_lengths" adds up to {lengths.sum()}, and there are {count} ids')
        starts[np.cumsum(lengths)[:-1]] = True
    return starts
