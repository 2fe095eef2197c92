"""Refuses sizes that cannot fit a device, before any data is read or anything is compiled.

These are lower bounds, to catch a slip of a few zeros. `maxtext plan` has the real figures.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from maxtext.configs import data_keys
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.jobs.builders.model import compute_dtype
from maxtext.run.job import Job
from maxtext.runtime import hardware

_BYTES_OF_A_SLOT = 20  # A batch has at least five arrays of 32 bits.
_SIZES_OF_A_MODEL = (
    *("vocab_size", "base_emb_dim", "base_mlp_dim", "base_num_decoder_layers"),
    *("base_num_query_heads", "head_dim", "global_parameter_scale"),
)


def device_bytes(arrays: Any) -> int:
    """Returns what a tree of arrays takes of each device. Those offloaded to the host take none."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(arrays)
        if leaf.sharding.memory_kind != "pinned_host"
    )


def require_room_to_train(c: Config, job: Job) -> None:
    """Raises UserError if the state, a batch or a microbatch's activations alone are too large."""
    state = device_bytes(job.abstract_state())
    _require_room(c, job.mesh, state, "the weights and the optimizer", *_SIZES_OF_A_MODEL)
    rows_key = "global_batch_size" if c.global_batch_size else "gradient_accumulation_steps"
    batch = job.loader.batch_size * c.max_target_length * _BYTES_OF_A_SLOT / job.mesh.size
    keys = "per_device_batch_size", rows_key, "max_target_length"
    _require_room(c, job.mesh, batch, "the rows of a step", *keys)
    # A scan keeps each block's input for the backward pass, whatever is computed again.
    require_room_to_run(c, job.mesh, "per_device_batch_size", c.layers if c.scan_layers else 1)
    if data_keys.evaluates(c):
        require_room_to_run(c, job.mesh, "eval_per_device_batch_size")


def require_room_to_run(c: Config, mesh: Mesh, rows_key: str, layers_kept: int = 1) -> None:
    """Raises UserError if the hidden states of one batch are too large. A key gives its rows."""
    slots = getattr(c, rows_key) * c.max_target_length
    size = slots * c.width * jnp.dtype(compute_dtype(c)).itemsize * layers_kept
    _require_room(c, mesh, size, "the activations", rows_key, "max_target_length", "base_emb_dim")


def _require_room(c: Config, mesh: Mesh, size: float, what: str, *keys: str) -> None:
    limit = hardware.memory_limit(list(mesh.devices.flat))
    if limit and size > limit:
        values = ", ".join(f"{key}={getattr(c, key):.12g}" for key in keys)
        raise UserError(
            f"{what} would take at least {size / hardware.GIB:,.1f} GiB of each device, which has "
            f"{limit / hardware.GIB:,.1f} GiB. Lower one of {values}; or use more devices"
        )
