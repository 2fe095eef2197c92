"""The attention problems that `doctor` and the benchmarks time, and the baseline for them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_kernels import masks
from maxtext_kernels.limits import Problem

KINDS = "causal", "packed", "tree"


@dataclasses.dataclass(frozen=True)
class Case:
    """One attention problem: its kind of mask, its shapes, and its layer's settings.

    A `soft_cap` or a `window` of 0 means that there is none.
    """

    kind: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    value_size: int = 0  # If it is less than `size`.
    soft_cap: float = 0
    window: int = 0

    def __str__(self) -> str:
        shape = f"{self.batch} x {self.length}, {self.heads}/{self.kv_heads} x {self.size}"
        return ", ".join([f"{self.kind} {shape}", *self.settings()])

    def settings(self) -> list[str]:
        """Returns the settings that are on, in words."""
        values = {"values of": self.value_size, "cap": self.soft_cap, "window": self.window}
        return [f"{name} {value:g}" for name, value in values.items() if value]

    def shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of q, k, v and the output."""
        values = self.value_size or self.size
        heads = self.heads, self.kv_heads, self.kv_heads, self.heads
        sizes = self.size, self.size, values, values
        return [(self.batch, self.length, *head) for head in zip(heads, sizes, strict=True)]

    def problem(self, dtype: str, is_causal: bool) -> Problem:
        """Returns what the choice of a backend depends on."""
        settings = bool(self.soft_cap), bool(self.window), self.value_size
        return Problem(self.batch, self.length, self.length, self.size, dtype, is_causal, *settings)

    def keywords(self, rows: int) -> dict[str, Any]:
        """Returns the settings as arguments of the attention op, for so many of the rows."""
        if not self.window:
            return {"soft_cap": self.soft_cap}
        depths = masks.depths(self.mask()[:rows])
        return {"soft_cap": self.soft_cap, "window": self.window, "depths": depths}

    def mask(self) -> np.ndarray:
        """Returns the mask of the batch.

        A causal row is one document. A packed row has documents of 150 to 900 tokens. In a tree,
        the first fifth of the row is a shared prefix, and branches of those lengths follow it.
        """
        parents, rng = np.arange(self.length) - 1, np.random.default_rng(0)
        start = self.length // 5 if self.kind == "tree" else 0
        if self.kind != "causal":
            starts = start + np.cumsum(rng.integers(150, 901, self.length // 150))
            parents[starts[starts < self.length]] = start - 1
        return masks.tree(np.tile(parents, (self.batch, 1)))

    def flops(self) -> float:
        """Returns the useful work of both passes: seven matmuls, over the visible pairs alone."""
        seen = np.minimum(masks.depths(self.mask()) + 1, self.window or self.length)
        widths = 4 * self.size + 3 * (self.value_size or self.size)
        return 2.0 * widths * self.heads * float(seen.sum(dtype=np.int64))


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
