"""C++ kernels that work on each row independently: RMSNorm, SwiGLU, RoPE, cross entropy and sums.

The trainer uses them; they are not in the public API. Arrays are float32 or bfloat16. The
arithmetic is in float32, and a result is rounded once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from maxtext_kernels import _native  # type: ignore[attr-defined]
from maxtext_kernels.cpu import INSTRUCTION_SETS, call_native

jax.ffi.register_ffi_target("maxtext_rowwise", _native.rowwise, platform="cpu")


def _call(
    kernel: str,
    arguments: Sequence[jax.Array],
    results: Sequence[Any],
    aliases: dict[int, int] | None = None,
    epsilon: float = 0.0,
) -> Sequence[jax.Array]:
    """Runs a kernel of rowwise_problem.h. See `cpu.call_native`."""
    own = {"kernel": kernel, "epsilon": np.float32(epsilon), "instruction_set": INSTRUCTION_SETS[0]}
    return call_native("maxtext_rowwise", arguments, results, aliases, **own)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    """Returns each row of x [N, E] over its root mean square, times the float32 scale [E]."""
    return _call("rms_norm", (x, scale), [x], epsilon=epsilon)[0]


def _rms_norm_backward(epsilon: float, saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, scale = saved
    tasks = -(-len(x) // _native.rows_of_task(x.shape[1]))
    results = x, jax.ShapeDtypeStruct((tasks, x.shape[1]), jnp.float32)
    d_x, d_scales = _call("rms_norm_gradient", (x, scale, d_y), results, epsilon=epsilon)
    return d_x, d_scales.sum(0)


rms_norm.defvjp(
    lambda x, scale, epsilon: (rms_norm(x, scale, epsilon), (x, scale)), _rms_norm_backward
)


@jax.custom_vjp
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Returns silu(gate) * up. Both are [N, M]."""
    return _call("swiglu", (gate, up), [gate])[0]


swiglu.defvjp(
    lambda gate, up: (swiglu(gate, up), (gate, up)),
    lambda saved, d_y: tuple(_call("swiglu_gradient", (*saved, d_y), saved)),
)


@jax.custom_vjp
def weighted_swiglu(gate: jax.Array, up: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns silu(gate) * up * weights. The first two are [N, M], and the last float32 [N, 1]."""
    return _call("weighted_swiglu", (gate, up, weights), [gate])[0]


weighted_swiglu.defvjp(
    lambda *operands: (weighted_swiglu(*operands), operands),
    lambda saved, d_y: tuple(_call("weighted_swiglu_gradient", (*saved, d_y), saved)),
)


def sum_of_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns x[indices].sum(1), for indices [N, terms]. One that is out of range adds nothing.

    It has no gradient.
    """
    result = jax.ShapeDtypeStruct((len(indices), x.shape[1]), x.dtype)
    return _call("sum_of_rows", (x, indices), [result])[0]


def sum_of_squares(x: jax.Array) -> jax.Array:
    """Returns the float32 sum of the squares of any array's elements. It has no gradient."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    tasks = -(-len(rows) // _native.rows_of_task(rows.shape[1]))
    return _call("sum_of_squares", [rows], [jax.ShapeDtypeStruct((tasks,), jnp.float32)])[0].sum()


@jax.custom_vjp
def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns elements i and i + D / 2 of x [N, heads, D] by angle i of its row.

    The tables are float32 [N, D / 2], and get no gradient.
    """
    return _call("rotation", (x, cos, sin), [x])[0]


rotate.defvjp(
    lambda x, cos, sin: (rotate(x, cos, sin), (cos, sin)),
    lambda tables, d_y: (rotate(d_y, tables[0], -tables[1]), None, None),
)


def cross_entropy(
    logits: jax.Array, targets: jax.Array, weights: jax.Array, z: jax.Array, dtype: DTypeLike
) -> Sequence[jax.Array]:
    """Returns the parts of the cross entropy of float32 logits [N, V], and a gradient.

    Returns:
      Each row's log-sum-exp and its target's logit, both [N]; and in `dtype`, the gradient by the
      logits of sum(weights * (cross entropy + z * log-sum-exp^2)).
    """
    for_each_row = jax.ShapeDtypeStruct(targets.shape, jnp.float32)
    results = for_each_row, for_each_row, jax.ShapeDtypeStruct(logits.shape, dtype)
    arguments = logits, jnp.float32(z), jnp.int32(targets), jnp.float32(weights)
    return _call("cross_entropy", arguments, results, {0: 2} if dtype == jnp.float32 else None)
