"""The grouped matmul for NVIDIA GPUs from Ampere on, in Pallas Triton. A CPU interprets it.

A thread block sums one tile of a result, in a fixed order, so results are repeatable.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.typing import DTypeLike

from maxtext_kernels.grouped.operands import Backend, Layer, tiles
from maxtext_kernels.target import current_target

Ref = Any
_MIN_SIDE, _MAX_SIDE = 16, 128  # Of a tile of a result.
_STEP_BYTES = 128  # Of each row, in one step of the sum.
_STAGES = 3  # Three steps of both operands fit the 99 KiB of shared memory of the smaller GPUs.


class _Span:
    """`length` indices from `first` on, of which only those below `end` exist."""

    def __init__(self, first: Any, length: int, end: Any) -> None:
        self.slice = pl.ds(first, length)
        self.exists = first + jnp.arange(length, dtype=jnp.int32) < end


def _side(length: int, most: int = _MAX_SIDE) -> int:
    return min(most, max(_MIN_SIDE, pl.next_power_of_2(length)))


def _load(ref: Ref, leading: tuple[Any, ...], down: _Span, across: _Span) -> jax.Array:
    mask = down.exists[:, None] & across.exists[None, :]
    return pltriton.load(ref.at[(*leading, down.slice, across.slice)], mask=mask, other=0)


def _store(ref: Ref, leading: tuple[Any, ...], down: _Span, across: _Span, x: jax.Array) -> None:
    mask = down.exists[:, None] & across.exists[None, :]
    pltriton.store(ref.at[(*leading, down.slice, across.slice)], x.astype(ref.dtype), mask=mask)


def _matmul(a: jax.Array, a_axis: int, b: jax.Array, b_axis: int) -> jax.Array:
    # Float32 follows `jax.default_matmul_precision`: TF32, unless that is "highest".
    precision = jax.lax.Precision.DEFAULT if a.dtype == jnp.bfloat16 else None
    axes = ((a_axis,), (b_axis,)), ((), ())
    return jax.lax.dot_general(a, b.astype(a.dtype), axes, precision, jnp.float32)


def _sum(steps: Any, add: Callable[[Any, jax.Array], jax.Array], shape: Any) -> jax.Array:
    # Triton needs both bounds in one dtype, and would take a plain 0 as 64 bits.
    return jax.lax.fori_loop(jnp.int32(0), steps, add, jnp.zeros(shape, jnp.float32))


def _launch(
    kernel: Callable[..., None], result: jax.ShapeDtypeStruct, grid: tuple[int, ...], area: int
) -> Callable[..., jax.Array]:
    """Returns the call of a kernel whose tiles of the result have `area` elements."""
    warps = 8 if area == _MAX_SIDE**2 else 4
    return pl.pallas_call(
        kernel,
        result,
        grid=grid,
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=_STAGES),
        interpret=current_target().platform == "cpu",
        name=kernel.__name__,
    )


def _product(rows: jax.Array, layer: Layer, sizes: jax.Array, transposed: bool) -> jax.Array:
    (count, inputs), outputs, groups = rows.shape, layer.stack.shape[3 - transposed], len(sizes)
    height, width = _side(-(-count // groups)), _side(outputs)
    depth = _side(inputs, _STEP_BYTES // max(rows.dtype.itemsize, layer.stack.dtype.itemsize))
    # The rows that are left form one more group, whose sums take no steps.
    plan = tiles(jnp.append(sizes, count - sizes.sum()), count, height)

    def grouped_product(plan: Ref, number: Ref, rows: Ref, stack: Ref, result: Ref) -> None:
        group, first, end = (plan[field, pl.program_id(1)] for field in range(3))
        own, columns = _Span(first, height, end), _Span(pl.program_id(0) * width, width, outputs)
        matrix = group, number[0]

        def add(step: Any, total: jax.Array) -> jax.Array:
            inner = _Span(step * depth, depth, inputs)
            right = _load(stack, matrix, *((columns, inner) if transposed else (inner, columns)))
            return total + _matmul(_load(rows, (), own, inner), 1, right, int(transposed))

        steps = jnp.where(group < groups, pl.cdiv(inputs, depth), jnp.int32(0))
        total = _sum(steps, add, (height, width))
        _store(result, (), own, columns, total)

    # Columns vary fastest, so the blocks that run together share their rows and matrices in L2.
    grid = pl.cdiv(outputs, width), len(plan.group)
    result = jax.ShapeDtypeStruct((count, outputs), rows.dtype)
    call = _launch(grouped_product, result, grid, height * width)
    return call(jnp.stack(plan), jnp.int32(layer.number)[None], rows, layer.stack)


def _outer(left: jax.Array, right: jax.Array, sizes: jax.Array, dtype: DTypeLike) -> jax.Array:
    inputs, outputs = left.shape[1], right.shape[1]
    height, width, depth = _side(inputs), _side(outputs), _STEP_BYTES // left.dtype.itemsize

    def grouped_outer(bounds: Ref, left: Ref, right: Ref, result: Ref) -> None:
        column, row, group = map(pl.program_id, range(3))
        down, across = _Span(row * height, height, inputs), _Span(column * width, width, outputs)
        first, end = bounds[group], bounds[group + 1]

        def add(step: Any, total: jax.Array) -> jax.Array:
            load = functools.partial(
                _load, leading=(), down=_Span(first + step * depth, depth, end)
            )
            return total + _matmul(load(left, across=down), 0, load(right, across=across), 0)

        steps = jax.lax.div(end - first + (depth - 1), jnp.int32(depth))
        total = _sum(steps, add, (height, width))
        _store(result, (group,), down, across, total)

    grid = pl.cdiv(outputs, width), pl.cdiv(inputs, height), len(sizes)
    result = jax.ShapeDtypeStruct((len(sizes), inputs, outputs), dtype)
    bounds = jnp.cumulative_sum(sizes, include_initial=True)
    return _launch(grouped_outer, result, grid, height * width)(bounds, left, right)


BACKEND = Backend(_product, _outer)
