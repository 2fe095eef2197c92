"""Attention's paged cache on a single CPU device, where the C++ kernel reads and writes it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxtext.models.layers.kv_cache import Rule
from maxtext.models.layers.paging import PAGE, CacheSize, Chunk, Step, abstract_pool
from maxtext.parallel import matmul
from maxtext_kernels import cpu, cpu_decode


def can_run(group: int, head_size: int, backend: str) -> bool:
    """Returns whether the C++ kernel can decode a layer on the current mesh.

    `group` is the number of query heads for each key-value head.
    """
    fits = group <= cpu_decode.MAX_GROUP and head_size <= cpu.MAX_HEAD_SIZE
    return fits and backend in ("auto", "cpu") and matmul.on_single_cpu()


class CpuKeyValueCache(NamedTuple):
    """Has the methods of `KeyValueCache`. A page of one head is contiguous."""

    keys: jax.Array  # [layers, pages, K, D, PAGE]
    values: jax.Array  # [layers, pages, K, PAGE, D]

    @classmethod
    def shapes(cls, size: CacheSize, heads: int, head_size: int, dtype: str) -> "CpuKeyValueCache":
        """Returns the abstract cache."""
        return cls._make(
            abstract_pool((size.layers, size.pages, heads, *page), dtype, jax.P())
            for page in ((head_size, PAGE), (PAGE, head_size))
        )

    def attend(
        self,
        layer: jax.Array,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        place: Chunk | Step,
        rule: Rule,
    ) -> tuple[jax.Array, "CpuKeyValueCache"]:
        """Stores the keys and values of new tokens, each of which attends to its row so far."""
        out, pools = cpu_decode.paged_attention(
            q,
            k,
            v,
            self,
            layer,
            jnp.where(place.active, place.positions, -1),
            place.tables,
            scale=rule.options.scale,
            window=rule.window,
            separate_rows=isinstance(place, Step),
            soft_cap=rule.options.soft_cap,
            sinks=rule.sinks,
        )
        return out.astype(q.dtype), CpuKeyValueCache(*pools)
