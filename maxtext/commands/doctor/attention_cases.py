"""The attention problems that `doctor` and the benchmarks time, and the peer that they run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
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


def with_dense_mask(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, implementation: Any
) -> jax.Array:
    """Returns JAX's own attention, with our mask as a dense one. None means causal.

    It is told that the rows are causal too, so that cuDNN can still skip half of the tiles.
    """
    seen = None if mask is None else jnp.arange(q.shape[1])[:, None] < mask[:, None, None]
    return jax.nn.dot_product_attention(
        q, k, v, mask=seen, is_causal=True, implementation=implementation
    )
