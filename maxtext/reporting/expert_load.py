"""The load of a mixture's experts: the names of its metrics, and the file that the report draws."""

import collections
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from maxtext.io import storage
from maxtext.reporting.trackers import Tracker

# An expert's tokens over the mean of its layer's experts: the most and the least in the model.
BUSIEST, IDLEST = "learning/moe_load_max", "learning/moe_load_min"
DROPPED = "learning/moe_dropped"  # The share of the tokens' choices that were over capacity.
TABLE = "expert_load"  # [mixtures, experts]: the tokens that chose each expert.
FILE = "expert_load.json"
FORMAT_VERSION = 1
_STEPS = 100  # The file sums the last so many.
_MAX_BYTES = 2**24


class RecentLoad(NamedTuple):
    """The tokens that chose each expert in some steps."""

    first_step: int
    last_step: int
    layers: list[int]  # The numbers of the layers that are mixtures.
    tokens: np.ndarray  # [layers, experts]


class LoadFile(Tracker):
    """Rewrites expert_load.json at each flush, with each expert's tokens in the latest steps."""

    def __init__(self, folder: str, layers: list[int]) -> None:
        self._path, self._layers = f"{folder}/{FILE}", layers
        self._recent = collections.deque[tuple[int, np.ndarray]](maxlen=_STEPS)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._recent.append((step, values[TABLE].astype(np.int64)))

    def flush(self) -> None:
        if self._recent:
            steps, tables = zip(*self._recent, strict=True)
            load = RecentLoad(steps[0], steps[-1], self._layers, np.sum(tables, 0).tolist())
            content = {"format_version": FORMAT_VERSION, **load._asdict()}
            storage.write(self._path, json.dumps(content).encode())


def read(folder: str) -> RecentLoad | None:
    """Returns the load in a run's folder, or None if it has no such file.

    Raises:
      ValueError: with the cause, if the file cannot be used.
    """
    if not storage.exists(path := f"{folder}/{FILE}"):
        return None
    try:
        content = json.loads(storage.read(path, 0, _MAX_BYTES))
        if content["format_version"] > FORMAT_VERSION:
            raise NotImplementedError
        layers, tokens = list(map(int, content["layers"])), np.array(content["tokens"], np.uint64)
        if tokens.ndim != 2 or len(tokens) != len(layers) or not tokens.size:
            raise ValueError
        return RecentLoad(int(content["first_step"]), int(content["last_step"]), layers, tokens)
    except NotImplementedError:
        raise ValueError(f"a later release wrote {FILE}") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{FILE} is damaged, or over 16 MB") from None
