"""Chooses the dtype and the remat policy of a run, where the keys leave them at `auto`.

A checkpoint records what was chosen, and a run that resumes keeps that, on any machine.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from maxtext.checkpoints.source import OrbaxSource
from maxtext.configs.schema import AUTO, Config
from maxtext.data.loader import Loader
from maxtext.jobs.builders.memory import device_bytes, matmul_output_bytes, microbatch_tokens
from maxtext.jobs.builders.model import inference_dtype, model_config
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.parallel import matmul
from maxtext.runtime import cluster, hardware
from maxtext_kernels import cpu

# What `minimal` may take of the memory that the state leaves. The rest is for the logits, one
# block's own values and the gathered weights, which only compiling can measure.
_SHARE_OF_FREE_MEMORY = 1 / 3
_MIB = 2**20
log = logging.getLogger(__name__)


def with_dtype(c: Config, resumed: Mapping[str, Any]) -> Config:
    """Returns the config with a dtype to train in, and one for its teacher, on the current mesh.

    `resumed` has the keys of the run that is being resumed, if any. A new run that goes on from
    load_full_state_path keeps the dtypes of that state's run.
    """
    if not resumed and c.load_full_state_path:
        resumed = OrbaxSource(c.load_full_state_path).keys
    dtype = _say("dtype", *_dtype(resumed.get("dtype"))) if c.dtype == AUTO else c.dtype
    overrides = dict(c.teacher_overrides)
    if overrides.get("dtype") == AUTO:
        recorded = resumed.get("teacher_overrides", {}).get("dtype", resumed.get("dtype"))
        overrides["dtype"] = _say("teacher_overrides.dtype", *_dtype(recorded))
    # They hold only the keys in which the two differ.
    if overrides.get("dtype") == dtype:
        del overrides["dtype"]
    return c.model_copy(update={"dtype": dtype, "teacher_overrides": overrides})


def _dtype(recorded: str | None) -> tuple[str, str]:
    if recorded:
        return recorded, "the run has used it so far"
    if inference_dtype() == "bfloat16":
        return "bfloat16", "accelerators are fastest in it"
    if matmul.on_single_cpu() and cpu.MULTIPLIES_BFLOAT16:
        return "bfloat16", "this CPU multiplies it faster than float32"
    return "float32", "bfloat16 would be no faster here"


def with_remat_policy(
    c: Config, loader: Loader, frozen: Sequence[Tree], resumed: Mapping[str, Any]
) -> Config:
    """Returns the config with `minimal` if there is ample memory for that, and else `full`.

    `frozen` has the shapes of the weights of the job's frozen models.
    """
    if c.remat_policy != AUTO:
        return c
    if recorded := resumed.get("remat_policy"):
        choice = recorded, "the run has used it so far"
    else:
        choice = _remat_policy(c, loader, frozen)
    return c.model_copy(update={"remat_policy": _say("remat_policy", *choice)})


def _remat_policy(c: Config, loader: Loader, frozen: Sequence[Tree]) -> tuple[str, str]:
    mesh = loader.mesh
    if c.attention == "dot_product":
        return "full", "attention=dot_product needs much memory of its own"
    # All processes must compile the same step, so the one with the least memory decides.
    own_limit = hardware.memory_limit(list(mesh.devices.flat)) or 0
    if not (limit := int(cluster.gather(own_limit // _MIB).min()) * _MIB):
        return "full", "the memory of these devices is not known"
    model = Model(model_config(c))
    state = device_bytes(model.abstract_params(mesh)) * _copies_of_the_weights(c)
    free = max(0, limit - state - device_bytes(frozen))
    kept = matmul_output_bytes(c, model, microbatch_tokens(c, loader))
    sizes = f"{kept / hardware.GIB:,.2f} GiB of the {free / hardware.GIB:,.1f} GiB that are free"
    if kept <= free * _SHARE_OF_FREE_MEMORY:
        return "minimal", f"it computes no matmul twice, and keeps about {sizes}"
    return "full", f"minimal would keep about {sizes}, which is over a third"


def _copies_of_the_weights(c: Config) -> int:
    """Returns the weights, two moments, and a float32 gradient and its total, in weights' sizes."""
    if getattr(c, "lora.enable_lora") and not getattr(c, "lora.train_embeddings"):
        return 1
    float32 = 4 // jnp.dtype(c.weight_dtype).itemsize
    outer = 1 + float32 if c.enable_diloco else 0  # The outer weights, and their momentum.
    return 3 + 2 * float32 + outer


def _say(key: str, value: str, reason: str) -> str:
    log.info(f"Chose {key}={value}, as {reason}")
    return value
