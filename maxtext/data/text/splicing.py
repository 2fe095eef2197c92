"""Tokenises a text in pieces, with the ids that it would have as a whole.

A tokenizer needs over 100 bytes for each character that it holds at once, and time for each one
that it sees again. So a text is cut where no token spans the cut, and each piece is encoded after a
little of the text before it, whose tokens are then dropped.
"""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from maxtext.data.text.vocabularies import CORES

Encode = Callable[[list[str]], list[np.ndarray]]

LONG = 2**19  # A text of more characters is encoded in pieces.
_PIECE = 2**16
_CONTEXT = 128  # Characters on each side of a cut that can decide the tokens there.
_STRIDE = 1024  # `PrefixEncoder` encodes again about so much of what two texts share.
_WORD_END = re.compile(r"(?<=\S)\s")


def common_prefix_length(a: str, b: str) -> int:
    """Returns how many characters two texts share at their start, by halving, for speed."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def starts_with(ids: np.ndarray, prefix: np.ndarray) -> bool:
    """Returns whether the ids begin with those of `prefix`."""
    return np.array_equal(ids[: len(prefix)], prefix)


def encode_any_length(encode: Encode, texts: list[str]) -> list[list[np.ndarray]]:
    """Returns the ids of each text, as one array for a short text and several for a long one."""
    short = iter(encode([text for text in texts if len(text) <= LONG]))
    return [[next(short)] if len(text) <= LONG else _pieces(encode, text) for text in texts]


def _pieces(encode: Encode, text: str) -> list[np.ndarray]:
    found = (_find_cut(encode, text, near) for near in range(_PIECE, len(text) - _PIECE, _PIECE))
    spans = list(itertools.pairwise([0, *filter(None, found), len(text)]))
    pieces, at_a_time = [], 2 * CORES
    for first in range(0, len(spans), at_a_time):
        pieces += _encode_spans(encode, text, spans[first : first + at_a_time])
    return pieces


def _find_cut(encode: Encode, text: str, near: int) -> int | None:
    """Returns a place within _CONTEXT after `near` that no token spans, or None.

    The end of a word is the likeliest. Text without spaces is tried at every character.
    """
    word_ends = [match.start() for match in _WORD_END.finditer(text, near, near + _CONTEXT)]
    for cut in (*word_ends, *range(near, near + _CONTEXT)):
        start = max(0, cut - _CONTEXT)
        before, across = encode([text[start:cut], text[start : cut + _CONTEXT]])
        if starts_with(across, before):
            return cut
    return None


def _encode_spans(encode: Encode, text: str, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """Returns the ids of each span of the text. Each must start at 0 or at a cut."""
    contexts = [text[max(0, start - _CONTEXT) : start] for start, _ in spans]
    pieces = [text[max(0, start - _CONTEXT) : stop] for start, stop in spans]
    encoded = encode(contexts + pieces)
    pairs = zip(encoded[: len(spans)], encoded[len(spans) :], strict=True)
    return [ids[len(context) :] for context, ids in pairs]


class PrefixEncoder:
    """Encodes a series of texts, reusing the ids of what each shares with the one before.

    A conversation's turns are such a series, so they take linear time and not quadratic.
    """

    def __init__(self, encode: Encode) -> None:
        self._encode, self._text = encode, ""
        self._ids = np.zeros(0, np.int32)  # Of the text up to the last cut.
        self._cuts = [(0, 0)]  # The number of characters, and of ids, before each cut.

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of the text: int32 [tokens]."""
        # A cut holds only while the text around it stays the same.
        settled = common_prefix_length(self._text, text) - _CONTEXT
        while self._cuts[-1][0] > max(0, settled):
            self._cuts.pop()
        (start, count), self._text = self._cuts[-1], text
        self._ids = self._ids[:count]
        if settled - start > _STRIDE and (cut := _find_cut(self._encode, text, settled - _CONTEXT)):
            before, after = _encode_spans(self._encode, text, [(start, cut), (cut, len(text))])
            self._ids = np.concatenate([self._ids, before])
            self._cuts.append((cut, len(self._ids)))
        else:
            (after,) = _encode_spans(self._encode, text, [(start, len(text))])
        return np.concatenate([self._ids, after])
