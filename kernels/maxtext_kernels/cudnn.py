"""The cuDNN backend, for plain causal rows. It would turn any other mask into a dense bias."""

from typing import Any

import jax

from maxtext_kernels.operands import Masking, Options


def is_forward_pass(primitive: Any, *_: Any, **__: Any) -> bool:
    """A `jax.checkpoint` policy that keeps cuDNN's output and its softmax statistics.

    The statistics never leave JAX's own custom VJP, so they cannot be given a name to save.
    """
    return primitive.name == "dot_product_attention_fwd_wrapper"


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, masking: Masking, options: Options
) -> tuple[jax.Array, None]:
    """Returns the output of causal attention, [B, T, H, D], and None for the log-sum-exp.

    `masking` is not read: `dispatch.attend` sends only causal rows here. JAX can return cuDNN's
    log-sum-exp, but rounds it to bfloat16 and drops its cotangent, so a call that asks for the
    log-sum-exp runs on another backend.
    """
    out = jax.nn.dot_product_attention(
        q, k, v, scale=options.scale, is_causal=True, implementation="cudnn"
    )
    return out, None
