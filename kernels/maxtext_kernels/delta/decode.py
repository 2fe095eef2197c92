"""The gated delta rule for decoding, in plain JAX. It reads and writes a pool of states in place.

The pool is float32 [layers, rows, H, Dk, Dv]. The tokens' arrays start with [N], and so do their
`rows`, which are -1 for padding, and their `positions`. At position 0, a row's state is not read.
"""

import jax
import jax.numpy as jnp

from maxtext_kernels import masks
from maxtext_kernels.delta import chunks, reference
from maxtext_kernels.delta.chunks import CHUNK, Chunks
from maxtext_kernels.delta.operands import Tokens

Result = tuple[jax.Array, jax.Array]  # The outputs, [N, H, Dv], and the new pool.


def step(
    pool: jax.Array, layer: jax.Array, tokens: Tokens, rows: jax.Array, positions: jax.Array
) -> Result:
    """Adds token i to row i."""
    start = layer, 0, 0, 0, 0
    (old,) = jax.lax.dynamic_slice(pool, start, (1, len(rows), *pool.shape[2:]))
    goes_on, is_real = (x[:, None, None, None] for x in (positions > 0, rows >= 0))
    outputs, new = reference.step(jnp.where(goes_on, old, 0), tokens)
    return outputs, jax.lax.dynamic_update_slice(pool, jnp.where(is_real, new, old)[None], start)


def prefill(
    pool: jax.Array, layer: jax.Array, tokens: Tokens, rows: jax.Array, positions: jax.Array
) -> Result:
    """Adds a run of tokens to each of several rows. A row has at most one run."""
    solved = chunks.solve(tokens, masks.packed(rows))
    rows, positions = chunks.cut(rows, -1), chunks.cut(positions)
    # A visit is to the tokens of one row in one chunk.
    is_first = (rows >= 0) & (jnp.diff(rows, prepend=-1) != 0)
    firsts = jnp.flatnonzero(is_first, size=rows.size)

    def visit(number: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        pool, updates, outputs = carry
        chunk, first = jnp.divmod(firsts[number], CHUNK)
        own, row = Chunks(*(x[chunk] for x in solved.chunks)), rows[chunk, first]
        state = jnp.where(positions[chunk, first] > 0, pool[layer, row], 0)
        state = jax.lax.optimization_barrier(state)  # Else XLA may copy the pool to write to it.
        is_own = rows[chunk] == row
        more_updates, more_outputs = own.read(state, is_own)
        updates = updates.at[chunk].add(more_updates)
        state = own.state_at(first + is_own.sum() - 1, state, updates[chunk])
        return pool.at[layer, row].set(state), updates, outputs.at[chunk].add(more_outputs)

    start = pool, solved.updates, jnp.zeros_like(solved.updates)
    pool, updates, outputs = jax.lax.fori_loop(0, is_first.sum(), visit, start)
    return solved.outputs(updates, outputs, len(tokens.values)), pool
