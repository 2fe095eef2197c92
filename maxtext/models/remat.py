"""What each `remat_policy` keeps of a block for the backward pass, and in which memory.

A layer marks a tensor with `checkpoint_name`, under MaxText's name for it. The names are also the
keys of `remat_policy=custom`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import ad_checkpoint

from maxtext_kernels import cudnn
from maxtext_kernels.tiled import RESIDUALS

BLOCK_INPUT = "decoder_layer_input"
CONTEXT = "context"  # The attention kernel's output and log-sum-exp.
ADAPTER = "adapter"  # The output of LoRA's first matrix, which is as narrow as its rank.
CHOICES = "expert_choices"  # A router's, which every policy keeps on the device.
_QKV = frozenset({"query_proj", "key_proj", "value_proj", "qkv_proj"})
_ATTENTION_MATMULS = _QKV | {"query_wa_proj", "kv_wa_proj", "out_proj"}
_MLP_INPUTS = frozenset({"mlpwi", "mlpwi_0", "mlpwi_1", "moe_mlpwi_0", "moe_mlpwi_1"})
_MLP_OUTPUTS = frozenset({"mlpwo", "moe_mlpwo"})
_ALL_MATMULS = _ATTENTION_MATMULS | _MLP_INPUTS | _MLP_OUTPUTS | {ADAPTER}

# Every one of these policies also keeps CONTEXT on the device: it takes linear memory, and
# quadratic time to make again. So MaxText's names with and without it mean the same here.
_ON_DEVICE: dict[str, frozenset[str]] = {
    "minimal_with_context": _ALL_MATMULS,
    "minimal_flash": _ALL_MATMULS,
    "minimal": _ALL_MATMULS,
    "save_dot_except_mlpwi": _ATTENTION_MATMULS | _MLP_OUTPUTS,
    "save_dot_with_context_except_mlp": _ATTENTION_MATMULS,
    "save_dot_except_mlp": _ATTENTION_MATMULS,
    "save_qkv_proj": _QKV,
    "save_out_proj": frozenset({"out_proj"}),
    "full": frozenset(),
}
_ON_HOST = {"minimal_offloaded": _ALL_MATMULS, "qkv_proj_offloaded": _QKV}


@dataclasses.dataclass(frozen=True)
class Policy:
    """A policy for `jax.checkpoint` that keeps tensors by name, and computes the others again.

    JAX leaves out a tensor that the backward pass does not read, whatever a policy says.
    """

    on_device: frozenset[str]
    on_host: frozenset[str]  # In pinned memory.

    def __call__(self, primitive: Any, *_: Any, **params: Any) -> Any:
        """Returns what becomes of one operation's results."""
        name = params["name"] if primitive.name == "name" else None
        if name == RESIDUALS or cudnn.is_forward_pass(primitive):
            name = CONTEXT
        if name == CHOICES:
            return ad_checkpoint.Saveable
        if name in self.on_host:
            return ad_checkpoint.Offloadable(src="device", dst="pinned_host")
        return ad_checkpoint.Saveable if name in self.on_device else ad_checkpoint.Recompute


def policy(name: str, custom: Mapping[str, str]) -> Policy | None:
    """Returns the policy of this name, or None for "none", which keeps everything.

    `custom` has "remat", "device" or "offload" for each tensor, and is read only by "custom".
    """
    if name == "none":
        return None
    if name == "custom":
        on_device, on_host = (
            frozenset(tensor for tensor in custom if custom[tensor] == place)
            for place in ("device", "offload")
        )
        # A block's input stays on the device without being asked for, as all else is made from it.
        return Policy(on_device - {BLOCK_INPUT}, on_host)
    if name in _ON_HOST:
        return Policy(frozenset({CONTEXT}), _ON_HOST[name])
    return Policy(_ON_DEVICE[name] | {CONTEXT}, frozenset())
