"""The C++ kernels of decoding. The trainer's package uses them; they are not in the public API.

Activations and sums are float32. A row's result has the same bits whatever the other rows are, and
on any number of threads. Nothing here has a gradient.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_kernels import _native  # type: ignore[attr-defined]
from maxtext_kernels.cpu import INSTRUCTION_SETS

# As in decode_problem.h.
PANEL = 64  # Columns.
PAGE = 64  # Tokens.
MAX_GROUP = 128  # Query heads for one key-value head.

jax.ffi.register_ffi_target("maxtext_products", _native.products, platform="cpu")
jax.ffi.register_ffi_target("maxtext_paged_attention", _native.paged_attention, platform="cpu")


class Layout(enum.IntEnum):
    """How an array holds the matrices of L layers, each with K inputs and N outputs."""

    KERNEL = 0  # [A, L, ...], as a scan stacks them for training. Without L it reshapes to [K, N].
    TABLE = 1  # [L, N, K], as an embedding lies.
    PANELS = 2  # [L, N / PANEL, K, PANEL], rounded up. It is read in one stream, so is the fastest.


class Stack(NamedTuple):
    """The weights of a product."""

    values: jax.Array  # float32, bfloat16 or int8.
    layout: Layout
    outputs: int


def products(
    x: jax.Array, stacks: Sequence[Stack], layer: Any, instruction_set: str = INSTRUCTION_SETS[0]
) -> Sequence[jax.Array]:
    """Returns x [M, K] times one layer's matrix of each stack, as float32 [M, N].

    Each weight is read where it lies and in its own dtype, and for up to 48 rows only once.
    """
    results = [jax.ShapeDtypeStruct((len(x), stack.outputs), jnp.float32) for stack in stacks]
    return jax.ffi.ffi_call("maxtext_products", results)(
        x.astype(jnp.float32),
        jnp.asarray(layer, jnp.int32),
        *(stack.values for stack in stacks),
        layouts=np.array([stack.layout for stack in stacks], np.int32),
        instruction_set=instruction_set,
    )


def paged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pools: tuple[jax.Array, jax.Array],
    layer: Any,
    positions: jax.Array,
    tables: jax.Array,
    *,
    scale: float,
    window: int,
    separate_rows: bool,
    soft_cap: float = 0.0,
    sinks: jax.Array | None = None,
    instruction_set: str = INSTRUCTION_SETS[0],
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Stores the keys and values of T new tokens, each of which attends to its row so far.

    Tokens whose rows share pages, and the heads of a group, read each page together.

    Args:
      q: [T, H, D].
      k: [T, K, D].
      v: like k.
      pools: the keys, [L, pages, K, D, PAGE], and the values, [L, pages, K, PAGE, D], in float32 or
        bfloat16. They are updated in place. Slots that no token sees may hold anything.
      layer: which of the L.
      positions: int32 [T]. A token with a negative one stores nothing, and its output is 0.
      tables: int32 [T, N], the pages of each token's row. One out of range raises an error.
      scale: of the scores.
      window: the tokens that a query sees, itself included; 0 for all.
      separate_rows: a promise that no token reads the page that another writes to.
      soft_cap: if not 0, each scaled score s becomes soft_cap * tanh(s / soft_cap).
      sinks: [H], one more score for each head, with no value.
      instruction_set: one of those that this CPU runs.

    Returns:
      The output, float32 [T, H, D], and the new pools.
    """
    results = [jax.ShapeDtypeStruct(q.shape, jnp.float32)]
    results += [jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools]
    call = jax.ffi.ffi_call("maxtext_paged_attention", results, input_output_aliases={6: 1, 7: 2})
    out, keys, values = call(
        *(x.astype(jnp.float32) for x in (q, k, v)),
        *(jnp.asarray(x, jnp.int32) for x in (layer, positions, tables)),
        *pools,
        np.zeros(0, np.float32) if sinks is None else sinks.astype(jnp.float32),
        scale=np.float32(scale),
        soft_cap=np.float32(soft_cap),
        window=np.int64(window),
        separate_rows=separate_rows,
        instruction_set=instruction_set,
    )
    return out, (keys, values)
