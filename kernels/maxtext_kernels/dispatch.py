"""The attention op: checks its arguments and hands them to a backend."""

import dataclasses
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maxtext_kernels import limits, masks, selection, tiled
from maxtext_kernels.operands import Masking, Options
from maxtext_kernels.target import current_target

DTYPES = (jnp.float32, jnp.bfloat16)


@overload
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    backend: str = "auto",
    offset: ArrayLike | None = None,
    soft_cap: float = 0.0,
    window: int | None = None,
    depths: ArrayLike | None = None,
    return_logsumexp: Literal[False] = False,
) -> jax.Array: ...
@overload
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    backend: str = "auto",
    offset: ArrayLike | None = None,
    soft_cap: float = 0.0,
    window: int | None = None,
    depths: ArrayLike | None = None,
    return_logsumexp: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    backend: str = "auto",
    offset: ArrayLike | None = None,
    soft_cap: float = 0.0,
    window: int | None = None,
    depths: ArrayLike | None = None,
    return_logsumexp: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes softmax(scale * q k^T) v over the keys that each query sees.

    Args:
      q: [B, T, H, D], float32 or bfloat16.
      k: [B, S, K, D], with S >= T. Query head h uses key-value head h // (H / K).
      v: [B, S, K, Dv]. All three must be finite even where they are masked, as 0 * NaN is NaN.
      mask: int32 [B, S]. The query at position i sees key j exactly when j <= i < mask[j], and
        j < mask[j] <= S. Causal if None. See `masks` for builders.
      scale: 1 / sqrt(D) if None.
      backend: "auto" for the best on this device; "cpu" (C++); "gpu" (Hopper), "triton" (any NVIDIA
        GPU from Ampere on) or "tpu", in Pallas, which a CPU interprets; "cudnn" (plain causal rows
        only); "xla" (portable); or "reference" (dense).
      offset: the position of the first query, as a scalar or [B]; it may be traced. If None, the
        queries are the last T positions.
      soft_cap: if not 0, each scaled score s becomes soft_cap * tanh(s / soft_cap).
      window: a query sees only so many of its keys, itself included. They are counted along the
        row, which suits chains, unless there are `depths`.
      depths: int32 [B, S], each token's depth in its tree. The query at position i then sees key j
        only if depths[i] - depths[j] < window.
      return_logsumexp: whether to return the log-sum-exp too.

    Returns:
      The output, [B, T, H, Dv] in q's dtype; or `(out, logsumexp)`. The log-sum-exp is float32
      [B, T, H], in base e, of the scores that each query sees. Both are differentiable.
    """
    _check_operands(q, k, v)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif isinstance(scale, jax.core.Tracer):  # The kernels take the scale as a constant.
        q, scale = (q * scale).astype(q.dtype), 1.0
    ends = masks.causal(k.shape[0], k.shape[1]) if mask is None else mask
    masking = Masking(ends, offset, is_causal=mask is None and window is None, depths=depths)
    if window is not None:
        masking = dataclasses.replace(masking, window=0 if depths is None else window)
        _check_masking(masking, *k.shape[:2])  # Narrowing could hide what is wrong with it.
        masking = dataclasses.replace(masking, ends=masks.window(ends, window, depths))
    options = Options(float(np.asarray(scale)), soft_cap=soft_cap)
    return attend(q, k, v, masking, options, backend, return_logsumexp)


@overload
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    backend: str = "auto",
    return_logsumexp: Literal[False] = False,
) -> jax.Array: ...
@overload
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    backend: str = "auto",
    *,
    return_logsumexp: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    backend: str = "auto",
    return_logsumexp: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    backend: str = "auto",
    return_logsumexp: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes attention from named operands: checks them, chooses a backend and runs it.

    The shapes, the backends and the results are those of `attention`. cuDNN is chosen, or may be
    named, only if `masking.is_causal`, there is no offset, and there are as many queries as keys.
    """
    _check_operands(q, k, v)
    if v.shape[3] > q.shape[3]:  # The backends take no values that are wider than the keys.
        q, k = (tiled.widen(x, v.shape[3]) for x in (q, k))
    batch, queries, _, size = q.shape
    keys = k.shape[1]
    offset = keys - queries if masking.offset is None else masking.offset
    _check_masking(masking, batch, keys)
    _check_offset(offset, batch, keys - queries)

    is_causal = masking.is_causal and masking.offset is None
    problem = limits.Problem(
        *(batch, queries, keys, size, q.dtype.name, is_causal),
        has_cap=bool(options.soft_cap),
        has_depths=masking.depths is not None,
        value_size=v.shape[3] if v.shape[3] < size else 0,
    )
    run = selection.load(_resolve_backend(backend, problem, return_logsumexp))
    offset = jnp.broadcast_to(jnp.asarray(offset, jnp.int32), (batch,))
    window = min(masking.window, masks.MAX_WINDOW)
    masking = jax.tree.map(jnp.asarray, dataclasses.replace(masking, offset=offset, window=window))
    out, logsumexp = run(q, k, v, masking, options)
    if not return_logsumexp:
        return out
    assert logsumexp is not None
    return out, logsumexp.swapaxes(1, 2)


def _resolve_backend(backend: str, problem: limits.Problem, needs_logsumexp: bool) -> str:
    """Returns the backend to run. Raises if one was named that cannot take the problem."""
    target = current_target()
    if backend != "auto":
        if backend not in selection.BACKENDS:
            raise ValueError(
                f"backend must be 'auto' or one of {selection.BACKENDS}, not {backend!r}"
            )
        if cause := limits.obstacle(backend, problem, target):
            raise ValueError(f"the {backend} backend {cause}")
    if needs_logsumexp and backend in ("auto", "cudnn"):
        # cuDNN has no differentiable log-sum-exp. The backend for masked rows does, and its passes
        # give the output too, so running cuDNN beside it would only repeat the work.
        return selection.choose(dataclasses.replace(problem, is_causal=False), target)
    return selection.choose(problem, target) if backend == "auto" else backend


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"q {q.shape}, k {k.shape}, v {v.shape}"
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"q, k and v must be [batch, length, heads, size]; got {shapes}")
    if k.shape[:3] != v.shape[:-1] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"k and v must match, with q's batch and head size; got {shapes}")
    if 0 in (*q.shape[2:], k.shape[2]) or q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a positive multiple of k's; got {shapes}")
    if v.shape[3] == 0:
        raise ValueError(f"v's head size must be at least 1; got {shapes}")
    if q.shape[1] > k.shape[1]:
        raise ValueError(f"there cannot be more queries than keys; got {shapes}")
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must all be float32 or all bfloat16; got {q.dtype}, {k.dtype}, {v.dtype}"
        )


def _check_masking(masking: Masking, batch: int, keys: int) -> None:
    _check_mask(masking.ends, batch, keys)
    if (depths := masking.depths) is None:
        if masking.window:
            raise ValueError("a window needs depths; on chains, use masks.window in their place")
        return
    if masking.window < 1:
        raise ValueError(f"depths need a window of at least 1 token, not {masking.window}")
    _check_one_for_each_key("depths", depths, batch, keys)
    if not isinstance(depths, jax.core.Tracer) and (np.asarray(depths) < 0).any():
        raise ValueError("depths cannot be negative")


def _check_one_for_each_key(name: str, array: ArrayLike, batch: int, keys: int) -> None:
    if np.shape(array) != (batch, keys):
        raise ValueError(f"{name} must be [batch, keys] = {(batch, keys)}, not {np.shape(array)}")
    if (dtype := getattr(array, "dtype", type(array))) != np.int32:
        raise TypeError(f"{name} must be int32, not {dtype}: see maxtext_kernels.masks")


def _check_mask(mask: ArrayLike, batch: int, keys: int) -> None:
    _check_one_for_each_key("mask", mask, batch, keys)
    if not isinstance(mask, jax.core.Tracer):  # The C++ kernel checks traced values as it runs.
        values = np.asarray(mask)
        out_of_range = (values <= np.arange(keys)) | (values > keys)
        if out_of_range.any():
            row, key = np.argwhere(out_of_range)[0]
            raise ValueError(
                f"mask[{row}, {key}] is {values[row, key]}, but must be from {key + 1} to {keys}"
            )


def _check_offset(offset: ArrayLike, batch: int, greatest: int) -> None:
    if np.shape(offset) not in ((), (batch,)) or jnp.result_type(offset).kind not in "iu":
        raise ValueError(f"offset must be one integer, or one for each of the {batch} rows")
    if not isinstance(offset, jax.core.Tracer):
        values = np.asarray(offset)
        if np.any((values < 0) | (values > greatest)):
            raise ValueError(
                f"offset is {values}, but must be from 0 to {greatest} (keys minus queries)"
            )
