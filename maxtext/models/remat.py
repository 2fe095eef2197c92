"""What each `remat_policy` keeps of a block for the backward pass."""

from collections.abc import Callable

import jax

from maxtext_kernels import cudnn
from maxtext_kernels.tiled import RESIDUALS

# The names are given in layers/. "none" keeps everything, and is not in the table.
KEPT = {
    "full": (),
    "save_out_proj": ("attention_out",),
    "save_qkv_proj": ("qkv",),
    "save_dot_except_mlp": ("qkv", "attention_out"),
    "save_dot_except_mlpwi": ("qkv", "attention_out", "mlp_out"),
    "minimal": ("qkv", "attention_out", "mlp_in", "mlp_out"),
}


def policy(name: str) -> Callable[..., bool]:
    """Returns the `jax.checkpoint` policy for a key of KEPT."""
    # The kernel's output is always kept: it takes linear memory, and quadratic time to make again.
    named = jax.checkpoint_policies.save_only_these_names(RESIDUALS, *KEPT[name])
    return jax.checkpoint_policies.save_from_both_policies(named, cudnn.is_forward_pass)
