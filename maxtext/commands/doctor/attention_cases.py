"""The attention problems that `doctor` and the benchmarks time."""

import dataclasses

import numpy as np

from maxtext_kernels import masks

KINDS = "causal", "packed", "tree"


@dataclasses.dataclass(frozen=True)
class Case:
    """The shapes of a problem, and its kind of mask."""

    kind: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int

    def __str__(self) -> str:
        shape = f"{self.batch} x {self.length}, {self.heads}/{self.kv_heads} x {self.size}"
        return f"{self.kind} {shape}"

    def mask(self) -> np.ndarray:
        """Returns the mask of documents of 150 to 900 tokens. A tree's share its first fifth."""
        parents, rng = np.arange(self.length) - 1, np.random.default_rng(0)
        start = self.length // 5 if self.kind == "tree" else 0
        if self.kind != "causal":
            starts = start + np.cumsum(rng.integers(150, 901, self.length // 150))
            parents[starts[starts < self.length]] = start - 1
        return masks.tree(np.tile(parents, (self.batch, 1)))

    def flops(self) -> float:
        """Returns the useful work of both passes: seven matmuls, over the visible pairs alone."""
        pairs = np.sum(self.mask() - np.arange(self.length), dtype=np.int64)
        return 14.0 * self.size * self.heads * float(pairs)
