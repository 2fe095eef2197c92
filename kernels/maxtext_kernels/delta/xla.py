"""The gated delta rule on forests, in plain JAX, for any device.

`chunks.py` solves all chunks in parallel, each as if it started from a zero state. This file does
the sequential part: it visits each entry (see `chunks.py`) of each chunk in order, and adds the
effect of that entry's state.

In depth-first order, tokens after a chunk can descend only from the path to the chunk's last token.
That path has one entry, whose state is kept as the chunk's *base*. The state at any fork is
recomputed from the base and the updates of its chunk. So both passes keep one state for each chunk,
however forks nest. As in the C++, only the inputs are kept between the passes, whatever the remat
policy.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from maxtext_kernels.delta import chunks
from maxtext_kernels.delta.chunks import CHUNK, Chunks, Solved
from maxtext_kernels.delta.operands import Forest, Tokens


class _Visits(NamedTuple):
    """The entries of a row, in order. A chain has one for each chunk but the first.

    Attributes:
      entries: [N, C], that of each token; -1 if its root is in its own chunk.
      firsts: [N * C], the first token of each run of tokens with one entry. Then come zeros.
      count: of those runs.
    """

    entries: Any
    firsts: Any
    count: Any

    def at(self, number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns a visit's chunk, its entry, and which of the chunk's tokens have that entry.

        After the last visit none has, so a row can wait for others that have more.
        """
        chunk, first = jnp.divmod(self.firsts[number], CHUNK)
        entry = jnp.maximum(self.entries[chunk, first], 0)
        return chunk, entry, self.entries[chunk] == entry


class _Sums(NamedTuple):
    """What visits add to: updates and outputs [N, H, C, Dv], and bases [N, H, Dk, Dv]."""

    updates: Any
    outputs: Any
    bases: Any


class _Operands(NamedTuple):
    """What one visit reads: its own chunk, and the entry's chunk with its base and updates."""

    own: Chunks
    source: Chunks
    base: Any
    updates: Any


@jax.checkpoint
def delta_rule(tokens: Tokens, forest: Forest) -> jax.Array:
    """Returns the outputs, [B, T, H, Dv]."""
    solved = jax.vmap(chunks.solve)(tokens, forest.ends)
    updates, outputs = _visit_all(solved.chunks, solved.updates, jax.vmap(_plan)(forest))
    finish = functools.partial(Solved.outputs, length=forest.ends.shape[1])
    return jax.vmap(finish)(solved, updates, outputs)


@jax.checkpoint
def convolve(x: jax.Array, filters: jax.Array, forest: Forest) -> jax.Array:
    """Returns the convolution along each token's path. See `delta.convolve`."""
    total, ancestors = filters[-1] * x, forest.parents
    for weights in filters[-2::-1] if len(filters) > 1 else ():
        total += weights * jax.vmap(functools.partial(_take, fill=0))(x, ancestors)
        ancestors = jax.vmap(functools.partial(_take, fill=-1))(forest.parents, ancestors)
    return total


def _take(x: jax.Array, indices: jax.Array, fill: int) -> jax.Array:
    return x.at[indices].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _plan(forest: Forest) -> _Visits:
    parents = chunks.cut(forest.parents, -1)
    # Of a token's ancestors in its chunk, the topmost has the earliest parent. Padding has none.
    on_path = jnp.where(chunks.visibility(forest.ends), parents[:, None], parents[..., None])
    entries = on_path.min(-1)
    is_first = (entries >= 0) & (jnp.diff(entries, prepend=-1) != 0)
    return _Visits(entries, jnp.flatnonzero(is_first, size=entries.size), is_first.sum())


def _operands(row: Chunks, sums: _Sums, chunk: jax.Array, source: jax.Array) -> _Operands:
    own, of_source = (Chunks(*(x[index] for x in row)) for index in (chunk, source))
    # Else XLA may read these inside the operation that adds to the sums, and so copy them all.
    base, updates = jax.lax.optimization_barrier((sums.bases[source], sums.updates[source]))
    return _Operands(own, of_source, base, updates)


def _visit(entry: jax.Array, is_below: jax.Array, operands: _Operands) -> _Sums:
    """Returns what one entry adds to the sums of a chunk."""
    state = operands.source.state_at(entry % CHUNK, operands.base, operands.updates)
    return _Sums(*operands.own.read(state, is_below), jnp.where(is_below[-1], state, 0))


def _add(totals: Any, index: jax.Array, terms: Any) -> Any:
    return jax.tree.map(lambda total, term: total.at[index].add(term), totals, terms)


# A loop's length must not be mapped over, or each turn would choose between whole arrays.
@sequential_vmap
def _forward(rows: Chunks, updates: jax.Array, visits: _Visits) -> _Sums:
    def turn(number: jax.Array, row: Chunks, own_visits: _Visits, sums: _Sums) -> _Sums:
        chunk, entry, is_below = own_visits.at(number)
        operands = _operands(row, sums, chunk, entry // CHUNK)
        return _add(sums, chunk, _visit(entry, is_below, operands))

    bases = jnp.zeros((*updates.shape[:3], rows.keys.shape[-1], updates.shape[-1]))
    return jax.lax.fori_loop(
        0,
        visits.count.max(),
        lambda number, sums: jax.vmap(functools.partial(turn, number))(rows, visits, sums),
        _Sums(updates, jnp.zeros_like(updates), bases),
    )


@sequential_vmap
def _backward(saved: Any, cotangents: Any) -> tuple[Chunks, jax.Array, None]:
    """Makes the visits in reverse. Each reads only sums that were final when it was first made."""

    def turn(number: jax.Array, own_saved: Any, gradients: Any) -> tuple[Chunks, _Sums]:
        (row, own_visits, sums), (d_row, d_sums) = own_saved, gradients
        chunk, entry, is_below = own_visits.at(number)
        source = entry // CHUNK
        visit = functools.partial(_visit, entry, is_below)
        _, pull_back = jax.vjp(visit, _operands(row, sums, chunk, source))
        (d,) = pull_back(jax.lax.optimization_barrier(_Sums(*(x[chunk] for x in d_sums))))
        d_own = _add((d_row.queries, d_row.erasers), chunk, (d.own.queries, d.own.erasers))
        d_source = _add(d_row[:3], source, d.source[:3])
        d_updates, d_bases = _add((d_sums.updates, d_sums.bases), source, (d.updates, d.base))
        return Chunks(*d_source, *d_own), d_sums._replace(updates=d_updates, bases=d_bases)

    rows, visits, sums = saved
    count, (d_updates, d_outputs) = visits.count.max(), cotangents
    d_rows, d_sums = jax.lax.fori_loop(
        0,
        count,
        lambda done, own: jax.vmap(functools.partial(turn, count - 1 - done))(saved, own),
        (
            jax.tree.map(jnp.zeros_like, rows),
            _Sums(d_updates, d_outputs, jnp.zeros_like(sums.bases)),
        ),
    )
    return d_rows, d_sums.updates, None


@jax.custom_vjp
def _visit_all(rows: Chunks, updates: jax.Array, visits: _Visits) -> tuple[jax.Array, jax.Array]:
    """Returns the updates with the entries' share, and the entries' share of the outputs."""
    return _visit_all_and_save(rows, updates, visits)[0]


def _visit_all_and_save(rows: Chunks, updates: jax.Array, visits: _Visits) -> tuple[Any, Any]:
    sums = _forward(rows, updates, visits)
    return (sums.updates, sums.outputs), (rows, visits, sums._replace(outputs=None))


_visit_all.defvjp(_visit_all_and_save, _backward)
