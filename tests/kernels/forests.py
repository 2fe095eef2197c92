"""Random forests, and the plain definition of who sees whom."""

import numpy as np


def random_parents(rng, length, turn=0.05):
    """Depth-first parents. With probability `turn` a token leaves the chain for an ancestor."""
    parents, path = [], []
    for token in range(length):
        if rng.random() < turn:
            del path[rng.integers(len(path) + 1) :]
        parents.append(path[-1] if path else -1)
        path.append(token)
    return np.array(parents, np.int32)


def path_to(parents, token):
    """The token's ancestors from the root down, then the token."""
    path = []
    while token >= 0:
        path.append(token)
        token = parents[token]
    return path[::-1]


def visible(mask, window=0):
    """[query, key] booleans for one row of a mask. A window leaves each query its last keys."""
    index = np.arange(len(mask))
    seen = (index <= index[:, None]) & (index[:, None] < np.asarray(mask))
    return seen & (seen[:, ::-1].cumsum(1)[:, ::-1] <= window) if window else seen
