"""Turns a user's sequences of tokens into a batch of forests."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.data import trees
from maxtext.data.batch import LENGTHS, SLOTS, Batch
from maxtext.data.trees import TokenPath
from maxtext.errors import UserError, shorten


def build_forest(
    rows: Sequence[Sequence[Any]], length: int | None = None, sequences: int | None = None
) -> Batch:
    """Returns a batch in which the sequences of each row share their common prefixes.

    A model computes the same values on it as on each sequence alone, but computes a shared prefix
    once. Where sequences share a token, its loss weight is the sum of theirs, so a weighted sum
    over the batch also equals the sum over the sequences. The first token of a sequence has no
    weight, because nothing predicts it.

    Args:
      rows: For each row of the batch, a list of sequences. An empty list gives a row of padding. A
        sequence is a list or array of token ids, or a dict of such `"tokens"` and one of
        `"weights"` for each. Weights default to 1, and may be negative. Give a prompt the weight 0.
      length: The tokens in a row, with padding. The default is what the fullest row needs.
      sequences: The most sequences in a row. The default is the most that these rows have. Set both
        sizes when batches go to a jitted function, so that it is compiled only once.

    Returns:
      A `Batch` of NumPy arrays, which supports `Batch.by_sequence`.
    """
    paths = [_row(row, f"rows[{index}]") for index, row in enumerate(_listed(rows, "rows"))]
    forests = [trees.merge(row) for row in paths]
    length = _size("length", length, [len(forest.tokens) for forest in forests], "tokens")
    sequences = _size("sequences", sequences, list(map(len, paths)), "sequences")

    batch = trees.pack_forests([[own] if len(own.tokens) else [] for own in forests], length)
    weights = np.zeros_like(batch.weights)
    slots = np.zeros((len(paths), sequences, length), np.int32)
    lengths = np.zeros((len(paths), sequences), np.int32)
    for row, forest in enumerate(forests):
        for number, path in enumerate(paths[row]):
            is_counted = path.weights != 0
            places = trees.locate(forest, path.tokens)[is_counted]
            weights[row, places] += path.weights[is_counted]
            slots[row, number, : len(places)], lengths[row, number] = places, len(places)
    return batch.replace(weights=weights, extras={SLOTS: slots, LENGTHS: lengths})


def _listed(value: Any, place: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        raise UserError(f"build_forest: {place} must be a list, not {shorten(value)}")
    return list(value)


def _row(row: Any, place: str) -> list[TokenPath]:
    return [_path(own, f"{place}[{index}]") for index, own in enumerate(_listed(row, place))]


def _path(sequence: Any, place: str) -> TokenPath:
    """Returns a user's sequence as arrays, or raises UserError to say what is wrong with it."""
    fields = sequence if isinstance(sequence, Mapping) else {"tokens": sequence}
    if "tokens" not in fields or fields.keys() - {"tokens", "weights"}:
        raise UserError(
            f'build_forest: {place} must have "tokens", and may have "weights", but has '
            f"{shorten(list(fields))}"
        )
    tokens = _vector(fields["tokens"], kinds="iu")
    if tokens is None or not (0 <= tokens.min() <= tokens.max() < 2**31):
        raise UserError(
            f"build_forest: {place} must be a list of one or more token ids, not "
            f"{shorten(fields['tokens'])}. Each row is a list of sequences, even if it has only one"
        )
    weights = _vector(fields.get("weights", np.ones(len(tokens))), kinds="iufb")
    if weights is None or len(weights) != len(tokens) or not np.isfinite(weights).all():
        raise UserError(
            f'build_forest: the "weights" of {place} must be {len(tokens)} finite numbers, one for '
            f"each token, not {shorten(fields['weights'])}"
        )
    weights = weights.astype(np.float32)
    weights[0] = 0
    return TokenPath(tokens.astype(np.int32), weights)


def _vector(values: Any, kinds: str) -> np.ndarray | None:
    """Returns the values as an array, or None unless they are a list of NumPy's `kinds`."""
    try:
        array = np.asarray(values)
    except ValueError:  # Lists of unequal lengths.
        return None
    return array if array.ndim == 1 and len(array) and array.dtype.kind in kinds else None


def _size(name: str, given: int | None, needed: Sequence[int], unit: str) -> int:
    """Returns the size that was given, or else the least that holds every row."""
    most = max(needed, default=0)
    if given is None:
        return max(1, most)
    if not (isinstance(given, int | np.integer) and 0 < given <= 2**24):
        raise UserError(f"build_forest: {name}={shorten(given)} must be a count from 1 to 2^24")
    if most > given:
        raise UserError(
            f"build_forest: rows[{needed.index(most)}] has {most:,} {unit}, which is over "
            f"{name}={given:,}; raise {name}, or split the row"
        )
    return int(given)
