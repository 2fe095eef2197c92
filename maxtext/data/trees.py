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
        """The depth of each token, [tokens], with 0 at a root."""
        return masks.depths(self.mask)

    def cut(self, length: int) -> "Forest":
        """Returns the forest of the first `length` tokens."""
        tokens, parents, mask, weights = (field[:length] for field in self)
        return Forest(tokens, parents, np.minimum(mask, length), weights)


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


def checked_forest(
    tokens: Any, parents: Any, weights: Any = None, column: str = "tokens"
) -> Forest:
    """Returns the forest of a user's lists, or raises ValueError to say what is wrong with them.

    `column` is the name that the row has for its tokens.
    """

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
        checked(column, tokens, 0, 2**31, np.int32),
        None if parents is None else checked("parents", parents, -1, MAX_TOKENS, np.int32),
        None if weights is None else np.abs(checked("weights", weights, 0, 2**31, np.float32)),
    )


@dataclasses.dataclass
class _TrieNode:
    """A node of a radix trie: the run of tokens between two forks."""

    tokens: np.ndarray
    weights: np.ndarray
    children: dict[int, "_TrieNode"] = dataclasses.field(default_factory=dict)  # By first token.

    def split(self, at: int) -> None:
        """Moves the tokens from `at` on to a new child, which takes over the children."""
        rest = _TrieNode(self.tokens[at:], self.weights[at:], self.children)
        self.tokens, self.weights = self.tokens[:at], self.weights[:at]
        self.children = {int(rest.tokens[0]): rest}


class _Trie:
    """A radix trie of paths.

    A conversation's paths each share nearly all of the one before. So the nodes of the last path
    are kept, and the next one starts among them, not at the root.
    """

    def __init__(self) -> None:
        self.root = _TrieNode(np.zeros(0, np.int32), np.zeros(0, np.float32))
        self._last_tokens = self.root.tokens
        self._last_nodes = [(self.root, 0)]  # Each with the depth just below it.

    def add(self, path: TokenPath) -> None:
        """Inserts a path, and splits the node in which it forks."""
        tokens, weights = path
        # Shared tokens can be passed over only as far as the path adds no weight to them.
        unweighted = int(np.argmax(np.append(weights != 0, True)))
        passed = min(unweighted, shared_length(tokens, self._last_tokens))
        while self._last_nodes[-1][1] > passed:
            self._last_nodes.pop()
        (node, depth), self._last_tokens = self._last_nodes[-1], tokens
        while depth < len(tokens):
            if (first := int(tokens[depth])) not in node.children:
                # Copies, so that a short branch does not keep all of its path in memory.
                node.children[first] = _TrieNode(tokens[depth:].copy(), weights[depth:].copy())
            node = node.children[first]
            if (same := shared_length(tokens[depth:], node.tokens)) < len(node.tokens):
                node.split(same)
            node.weights = np.maximum(node.weights, weights[depth : depth + same])
            depth += same
            self._last_nodes.append((node, depth))


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Returns how many tokens two sequences share at their start."""
    size = min(len(a), len(b))
    return int(np.argmin(np.append(a[:size] == b[:size], False)))


def merge(paths: Iterable[TokenPath]) -> Forest:
    """Returns the paths as a forest in which each shared prefix appears once.

    A shared token gets the greatest of its weights. Siblings keep their order.
    """
    trie = _Trie()
    for path in paths:
        trie.add(path)
    nodes, forks, size, waiting = [], {}, 0, [(trie.root, -1)]
    while waiting:
        node, parent = waiting.pop()
        nodes.append(node)
        if parent != size - 1:
            forks[size] = parent
        size += len(node.tokens)
        waiting += [(child, size - 1) for child in reversed(node.children.values())]
    tokens = np.concatenate([node.tokens for node in nodes])
    weights = np.concatenate([node.weights for node in nodes])
    parents = np.arange(-1, size - 1, dtype=np.int32)
    parents[list(forks)] = list(forks.values())
    return forest(tokens, parents if forks else None, weights)


def locate(item: Forest, tokens: np.ndarray) -> np.ndarray:
    """Returns the index of each token of a path, in a forest that it was merged into."""
    slots, at, depth = np.zeros(len(tokens), np.int32), 0, 0
    while depth < len(tokens):
        while item.tokens[at] != tokens[depth]:
            at = item.mask[at]  # The next sibling.
        rest = np.arange(at, min(at + len(tokens) - depth, len(item.tokens)))
        is_a_chain = np.append(True, item.parents[rest[1:]] == rest[:-1])
        run = shared_length(np.where(is_a_chain, item.tokens[rest], -1), tokens[depth:])
        slots[depth : depth + run] = rest[:run]
        at, depth = at + run, depth + run
    return slots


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
