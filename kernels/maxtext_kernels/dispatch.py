"""The attention op: checks its arguments and hands them to a backend."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maxtext_kernels import limits, masks, selection
from maxtext_kernels.target import current_target

DTYPES = (jnp.float32, jnp.bfloat16)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    backend: str = "auto",
    offset: ArrayLike | None = None,
) -> jax.Array:
    """softmax(scale * q k^T) v over the keys that each query sees.

    Args:
      q: [B, T, H, D], float32 or bfloat16.
      k: [B, S, K, D], with S >= T. Query head h uses key-value head h // (H / K).
      v: like k.
      mask: int32 [B, S]. The query at position i sees key j exactly when j <= i < mask[j], and
        j < mask[j] <= S. Causal if None. See `masks` for builders.
      scale: 1 / sqrt(D) if None.
      backend: "auto" for the best on this device; "cpu" (C++); "gpu" or "tpu" (Pallas, which a CPU
        interprets); "cudnn" (plain causal rows only); "xla" (portable); or "reference" (dense).
      offset: the position of the first query, as a scalar or [B]; it may be traced. If None, the
        queries are the last T positions.

    Returns:
      [B, T, H, D], in q's dtype.
    """
    _check_operands(q, k, v)
    batch, queries, _, size = q.shape
    keys = k.shape[1]
    problem = limits.Problem(batch, queries, keys, size, q.dtype.name, mask is None)
    mask = masks.causal(batch, keys) if mask is None else mask
    offset = keys - queries if offset is None else offset
    _check_mask(mask, batch, keys)
    _check_offset(offset, batch, keys - queries)
    if backend == "auto":
        backend = selection.choose(problem, current_target())
    elif backend not in selection.BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {selection.BACKENDS}, not {backend!r}")
    elif cause := limits.obstacle(backend, problem, current_target()):
        raise ValueError(f"the {backend} backend {cause}")
    if isinstance(scale, jax.core.Tracer):  # The kernels take the scale as a constant.
        q, scale = (q * scale).astype(q.dtype), 1.0
    scale = size**-0.5 if scale is None else float(np.asarray(scale))
    offset = jnp.broadcast_to(jnp.asarray(offset, jnp.int32), (batch,))
    return selection.load(backend)(q, k, v, jnp.asarray(mask), offset, scale)


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"q {q.shape}, k {k.shape}, v {v.shape}"
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"q, k and v must be [batch, length, heads, size]; got {shapes}")
    if k.shape != v.shape or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"k and v must match, with q's batch and head size; got {shapes}")
    if 0 in (*q.shape[2:], k.shape[2]) or q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a positive multiple of k's; got {shapes}")
    if q.shape[1] > k.shape[1]:
        raise ValueError(f"there cannot be more queries than keys; got {shapes}")
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v must all be float32 or all bfloat16; got {q.dtype}, {k.dtype}, {v.dtype}"
        )


def _check_mask(mask: ArrayLike, batch: int, keys: int) -> None:
    if np.shape(mask) != (batch, keys):
        raise ValueError(f"mask must be [batch, keys] = {(batch, keys)}, not {np.shape(mask)}")
    if (dtype := getattr(mask, "dtype", type(mask))) != np.int32:
        raise TypeError(f"mask must be int32, not {dtype}: see maxtext_kernels.masks")
    if not isinstance(mask, jax.core.Tracer):  # The C++ kernel checks traced values as it runs.
        values = np.asarray(mask)
        for row, key in np.argwhere((values <= np.arange(keys)) | (values > keys))[:1]:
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
