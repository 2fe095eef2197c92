"""Refuses a job that cannot fit in a device's memory, before any data is read or compiled.

It refuses only if a lower bound is too large. `maxtext plan` has the real figures.
"""

import logging
from collections.abc import Iterator

import jax.numpy as jnp
from jax.sharding import Mesh

from maxtext.configs import data_keys
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.jobs.builders import memory
from maxtext.jobs.builders.memory import Memory
from maxtext.jobs.builders.model import compute_dtype
from maxtext.run.job import Job
from maxtext.runtime import hardware
from maxtext.runtime.hardware import GIB

_BYTES_OF_A_SLOT = 20  # A batch has at least five arrays of 32 bits.
_SIZES_OF_A_MODEL = (
    *("vocab_size", "base_emb_dim", "base_mlp_dim", "base_num_decoder_layers"),
    *("base_num_query_heads", "head_dim", "global_parameter_scale"),
)
log = logging.getLogger(__name__)


def require_room_to_train(c: Config, job: Job, smaller_microbatch: str) -> None:
    """Raises UserError if a step cannot fit, and warns if it is not expected to.

    `smaller_microbatch` has the job's keys for that remedy, or is empty.
    """
    rows_key = "global_batch_size" if c.global_batch_size else "gradient_accumulation_steps"
    batch = job.loader.batch_rows * job.loader.length * _BYTES_OF_A_SLOT / job.mesh.size
    keys = "per_device_batch_size", rows_key, "max_target_length"
    _require_room(c, job.mesh, batch, "the rows of a step", *keys)
    needs, limit = memory.estimate(c, job), hardware.memory_limit(list(job.mesh.devices.flat))
    if limit and needs.least > limit:
        raise UserError(
            f"a step would take at least {needs.least / GIB:,.1f} GiB of each device, which has "
            f"{limit / GIB:,.1f} GiB ({needs.parts()}). Try "
            + _remedies(c, needs, limit, smaller_microbatch)
        )
    if data_keys.evaluates(c):
        require_room_to_run(c, job.mesh, "eval_per_device_batch_size")
    if limit and needs.expected > limit:
        log.warning(
            f"A step may not fit: it takes {describe(c, job)}. If it does not, try "
            + _remedies(c, needs, limit, smaller_microbatch)
        )


def describe(c: Config, job: Job) -> str:
    """Returns the memory that a step is expected to take, for a message."""
    needs, limit = memory.estimate(c, job), hardware.memory_limit(list(job.mesh.devices.flat))
    of_limit = f", of {limit / GIB:,.1f}" if limit else ""
    return f"about {needs.expected / GIB:,.1f} GiB on each device{of_limit} ({needs.parts()})"


def _remedies(c: Config, needs: Memory, limit: int, smaller_microbatch: str) -> str:
    """Returns the keys that would save memory, those for the larger part first."""
    state = needs.weights + needs.optimizer + needs.gradients
    for_state, for_rows = list(_smaller_state(c)), list(_fewer_activations(c, smaller_microbatch))
    if state > limit and state > needs.kept:
        remedies = for_state  # No change to the rows would be enough.
    else:
        remedies = for_state + for_rows if state > needs.expected / 2 else for_rows + for_state
    return "; ".join([*remedies, "or more devices"])


def _smaller_state(c: Config) -> Iterator[str]:
    if not c.load_parameters_path:
        yield f"a smaller model than {_values(c, *_SIZES_OF_A_MODEL)}"
    elif not getattr(c, "lora.enable_lora"):
        yield "lora.enable_lora=True lora.lora_rank=16, which trains only a small adapter"
    if c.load_parameters_path and getattr(c, "lora.lora_weight_qtype") != "nf4":
        yield "lora.lora_weight_qtype=nf4, with LoRA, which keeps the frozen matrices in 4 bits"
    if c.weight_dtype == "float32":
        yield "weight_dtype=bfloat16, which halves the weights"


def _fewer_activations(c: Config, smaller_microbatch: str) -> Iterator[str]:
    if c.remat_policy != "full":
        yield "remat_policy=full"
    if smaller_microbatch:
        now = _values(c, smaller_microbatch.partition("=")[0])
        yield f"smaller microbatches than {now} gives, as with {smaller_microbatch}"
    yield f"shorter rows than {_values(c, 'max_target_length')}"


def require_room_to_run(c: Config, mesh: Mesh, rows_key: str) -> None:
    """Raises UserError if the hidden states of one batch are too large. A key gives its rows."""
    slots = getattr(c, rows_key) * c.max_target_length
    size = slots * c.width * jnp.dtype(compute_dtype(c)).itemsize
    _require_room(c, mesh, size, "the activations", rows_key, "max_target_length", "base_emb_dim")


def _require_room(c: Config, mesh: Mesh, size: float, what: str, *keys: str) -> None:
    limit = hardware.memory_limit(list(mesh.devices.flat))
    if limit and size > limit:
        raise UserError(
            f"{what} would take at least {size / GIB:,.1f} GiB of each device, which has "
            f"{limit / GIB:,.1f} GiB. Lower one of {_values(c, *keys)}; or use more devices"
        )


def _values(c: Config, *keys: str) -> str:
    return ", ".join(f"{key}={getattr(c, key):.12g}" for key in keys)
