"""Trees of tokens: building them from paths, and packing them whole into rows."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.data.batch import Batch, padding
from maxtext.errors import shorten
from maxtext_kernels import masks

MAX_TOKENS = 2**20  # The limit on one row of a user's token ids.


class Forest(NamedTuple):
    """One or more trees of tokens in depth-first order. Every field is [tokens]."""

    tokens: np.ndarray
    parents: np.ndarray  # -1 at a root.
    mask: np.ndarray  # The index just past each token's subtree, as in `Batch.mask`.
    weights: np.ndarray  # The loss weight of each token as a target: float32, and 0 at a root.

    @property
    def depths(self) -> np.ndarray:
        """The depth of each token, [tokens], with 0 at a root.

        The tokens before i are its ancestors, except those whose subtrees have ended.
        """
        ended = np.cumsum(np.bincount(self.mask, minlength=len(self.tokens) + 1))[:-1]
        return np.arange(len(self.tokens)) - ended

    @property
    def branches(self) -> bool:
        """Whether any token has several children, so that this is more than chains."""
        return bool(np.any((self.parents >= 0) & (self.parents != np.arange(len(self.tokens)) - 1)))

    def cut(self, length: int) -> "Forest":
        """Returns the forest of the first `length` tokens."""
        tokens, parents, mask, weights = (field[:length] for field in self)
        return Forest(tokens, parents, np.minimum(mask, length), weights)

    def within_window(self, size: int) -> "Forest":
        """Returns this forest, or raises ValueError if it branches and is deeper than the window.

        The mask cannot express a sliding window on a tree, so the model applies none to trees. A
        `size` of 0 means no window.
        """
        if 0 < size <= (depth := self.depths.max(initial=0)) and self.branches:
            raise ValueError(
                f"this tree is {depth + 1} deep, and sliding_window_size={size} cannot be applied "
                "to a tree; give its paths as separate rows"
            )
        return self


class TokenPath(NamedTuple):
    """The tokens from a root down, and their loss weights. Both are [tokens]."""

    tokens: np.ndarray
    weights: np.ndarray


def forest(
    tokens: np.ndarray, parents: np.ndarray | None = None, weights: np.ndarray | None = None
) -> Forest:
    """Returns the forest of these arrays, each [tokens]; one chain if there are no parents.

    Weights default to 1. Raises ValueError unless the parents are in depth-first order.
    """
    mask = masks.causal(1, len(tokens))[0] if parents is None else masks.tree(parents)
    parents = np.arange(len(tokens), dtype=np.int32) - 1 if parents is None else parents
    counted = np.where(parents >= 0, 1 if weights is None else weights, 0).astype(np.float32)
    return Forest(tokens, parents, mask, counted)


def checked_forest(tokens: Any, parents: Any, weights: Any = None) -> Forest:
    """Returns the forest of a user's lists, or raises ValueError to say what is wrong with them."""

    def checked(name: str, values: Any, least: int, bound: int, dtype: type) -> np.ndarray:
        kinds, what = ({int}, "index") if dtype is np.int32 else ({int, float, bool}, "number")
        if not (
            isinstance(values, list)
            and len(values) == len(tokens)
            and set(map(type, values)) <= kinds
            and all(least <= value < bound for value in values)
        ):
            raise ValueError(
                f'"{name}" must list one {what} for each of {len(tokens)} tokens, from {least} and '
                f"below {bound:,}, not {shorten(values)}"
            )
        return np.array(values, dtype)

    if len(tokens) > MAX_TOKENS:
        raise ValueError(f"a row may have up to {MAX_TOKENS:,} tokens")
    return forest(
        checked("tokens", tokens, 0, 2**31, np.int32),
        None if parents is None else checked("parents", parents, -1, MAX_TOKENS, np.int32),
        None if weights is None else np.abs(checked("weights", weights, 0, 2**31, np.float32)),
    )


@dataclasses.dataclass
class _TrieNode:
    """A node of a radix trie: the run of tokens between two forks."""

    tokens: np.ndarray
    weights: np.ndarray
    children: dict[int, "_TrieNode"] = dataclasses.field(default_factory=dict)  # By first token.

    def add(self, tokens: np.ndarray, weights: np.ndarray) -> None:
        """Inserts a path below this node, and splits the node in which it forks."""
        node = self
        while len(tokens) and int(tokens[0]) in node.children:
            node = node.children[int(tokens[0])]
            size = min(len(tokens), len(node.tokens))
            same = int(np.argmin(np.append(tokens[:size] == node.tokens[:size], False)))
            if same < len(node.tokens):
                rest = _TrieNode(node.tokens[same:], node.weights[same:], node.children)
                node.tokens, node.children = node.tokens[:same], {int(rest.tokens[0]): rest}
            node.weights = np.maximum(node.weights[:same], weights[:same])
            tokens, weights = tokens[same:], weights[same:]
        if len(tokens):
            node.children[int(tokens[0])] = _TrieNode(tokens, weights)


def merge(paths: Iterable[TokenPath]) -> Forest:
    """Returns the paths as a forest in which each shared prefix appears once.

    A shared token gets the greatest of its weights. Siblings keep their order.
    """
    root = _TrieNode(np.zeros(0, np.int32), np.zeros(0, np.float32))
    for path in paths:
        root.add(*path)
    nodes, parents, waiting = [], list[int](), [(root, -1)]
    while waiting:
        node, parent = waiting.pop()
        nodes.append(node)
        start = len(parents)
        parents += [parent, *range(start, start + len(node.tokens) - 1)][: len(node.tokens)]
        waiting += [(child, len(parents) - 1) for child in reversed(node.children.values())]
    tokens = np.concatenate([node.tokens for node in nodes])
    weights = np.concatenate([node.weights for node in nodes])
    return forest(tokens, np.array(parents, np.int32), weights)


def fill_rows(forests: Iterable[Forest], length: int) -> Iterator[list[Forest]]:
    """Yields the forests in their order, grouped into rows of up to `length` tokens."""
    row: list[Forest] = []
    used = 0
    for item in forests:
        if used + len(item.tokens) > length:
            yield row
            row, used = [], 0
        row.append(item)
        used += len(item.tokens)
    if row:
        yield row


def pack_forests(rows: Sequence[Sequence[Forest]], length: int) -> Batch:
    """Returns a batch, [len(rows), length], with each row's forests laid end to end.

    Each token is the target of its own slot, and is predicted from its parent. Roots have no
    weight.
    """
    batch = padding(len(rows), length)
    sources = np.zeros_like(batch.tokens)
    for row, forests in enumerate(rows):
        start = 0
        for item in forests:
            slots = row, slice(start, start + len(item.tokens))
            batch.tokens[slots] = batch.targets[slots] = item.tokens
            batch.positions[slots], batch.mask[slots] = item.depths, start + item.mask
            batch.weights[slots] = item.weights
            sources[slots] = start + np.maximum(item.parents, 0)
            start += len(item.tokens)
    return batch.replace(sources=sources)
