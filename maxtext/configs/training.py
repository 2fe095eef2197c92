"""The configs of the mesh, the step and the checkpoints, from the flat keys."""

import math
import os
import re

from jax.sharding import Mesh

from maxtext.checkpoints.config import SaveConfig
from maxtext.configs import data
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.parallel.axes import ROWS
from maxtext.parallel.mesh import AXES, MeshConfig
from maxtext.training.optimizer import OptimizerConfig, Schedule
from maxtext.training.step import StepConfig


def run_name(c: Config) -> str:
    if not c.run_name:
        raise UserError("run_name is required: it names the run's folder. Add run_name=my_run")
    if c.run_name.startswith("/") or ".." in c.run_name.split("/"):
        raise UserError(f"run_name={c.run_name} must stay inside base_output_directory")
    return c.run_name.replace("{data}", re.sub(r"\W+", "_", data.name(c)).strip("_"))


def run_folder(c: Config) -> str:
    return f"{storage.absolute(c.base_output_directory or 'maxtext_output')}/{run_name(c)}"


def recorded(c: Config) -> dict[str, object]:
    """The keys as a checkpoint keeps them, to be read from any working folder."""
    paths = {key: getattr(c, key) for key in ("tokenizer_path", "chat_template_path")}
    # The others are on gs://, or hub names.
    local = {key: storage.absolute(path) for key, path in paths.items() if os.path.exists(path)}
    return c.public() | local


def total_steps(c: Config) -> int:
    """-1 if they are to follow from the data."""
    return c.steps if c.steps > 0 else c.learning_rate_schedule_steps


def mesh_config(c: Config) -> MeshConfig:
    ici, dcn = ({a: getattr(c, f"{kind}_{a}_parallelism") for a in AXES} for kind in ("ici", "dcn"))
    return MeshConfig(ici, dcn, c.num_slices)


def _batch_key(c: Config, split: data.Split) -> str:
    is_own = split == "eval" and c.eval_per_device_batch_size
    return "eval_per_device_batch_size" if is_own else "per_device_batch_size"


def nominal_batch_size(c: Config, split: data.Split, devices: int) -> int:
    """The rows of one step, whether or not a mesh could take them."""
    rows = max(1, int(getattr(c, _batch_key(c, split)) * devices + 1e-9))
    return c.global_batch_size or rows * c.gradient_accumulation_steps if split == "train" else rows


def batch_size(c: Config, split: data.Split, mesh: Mesh) -> int:
    rows = _microbatch_rows(c, _batch_key(c, split), mesh)
    return rows * microbatches(c, mesh) if split == "train" else rows


def microbatches(c: Config, mesh: Mesh) -> int:
    if not (wanted := c.global_batch_size):
        return c.gradient_accumulation_steps
    rows = _microbatch_rows(c, "per_device_batch_size", mesh)
    count, left = divmod(wanted, rows)
    sum_ = f"per_device_batch_size={c.per_device_batch_size:g} x {mesh.size} devices = {rows} rows"
    if left:
        nearest = " or ".join(str(n * rows) for n in (count, count + 1) if n)
        raise UserError(
            f"global_batch_size={wanted} is not a multiple of {sum_}: {wanted} / {rows} = "
            f"{wanted / rows:g} microbatches. Take {nearest}, or change per_device_batch_size"
        )
    if c.gradient_accumulation_steps not in (1, count):
        raise UserError(
            f"global_batch_size={wanted} is {count} microbatches of {sum_}, but "
            f"gradient_accumulation_steps={c.gradient_accumulation_steps}; give only one of them"
        )
    return count


def _microbatch_rows(c: Config, key: str, mesh: Mesh) -> int:
    per_device = getattr(c, key)
    rows, shards = int(per_device * mesh.size + 1e-9), math.prod(mesh.shape[a] for a in ROWS)
    if rows == 0 or rows % shards:
        raise UserError(
            f"{key}={per_device:g} on {mesh.size} devices makes {per_device * mesh.size:g} rows, "
            f"which do not divide among {shards} data and fsdp shards; use a multiple of "
            f"{shards / mesh.size:g}, or raise ici_context_parallelism or ici_tensor_parallelism"
        )
    if c.max_target_length % mesh.shape["context"]:
        raise UserError(
            f"ici_context_parallelism and dcn_context_parallelism make {mesh.shape['context']} "
            f"shards, which do not divide max_target_length={c.max_target_length}"
        )
    return rows


def step_config(c: Config, mesh: Mesh) -> StepConfig:
    steps = c.learning_rate_schedule_steps
    schedule = Schedule(
        c.learning_rate,
        steps if steps > 0 else total_steps(c),
        c.warmup_steps_fraction,
        c.learning_rate_final_fraction,
    )
    optimizer = OptimizerConfig(
        kind=c.opt_type,
        schedule=schedule,
        b1=c.adam_b1,
        b2=c.adam_b2,
        eps=c.adam_eps,
        eps_root=c.adam_eps_root,
        weight_decay=c.adam_weight_decay,
        mu_dtype=c.mu_dtype or c.weight_dtype,
        undecayed=tuple(c.adamw_mask),
    )
    # No adapter could teach the model the rows of new tags.
    adapters = "/lora_" + "|token_embedder|logits_dense" * c.parallel_threads
    return StepConfig(
        optimizer,
        clip_norm=c.gradient_clipping_threshold,
        microbatches=microbatches(c, mesh),
        offload_optimizer=c.optimizer_memory_host_offload,
        dropout_seed=c.init_weights_seed,
        steps=total_steps(c),
        trained=adapters if getattr(c, "lora.enable_lora") else "",
    )


def save_config(c: Config) -> SaveConfig:
    return SaveConfig(
        f"{run_folder(c)}/checkpoints",
        in_background=c.async_checkpointing,
        keep=c.max_num_checkpoints_to_keep,
        use_ocdbt=c.checkpoint_storage_use_ocdbt,
        use_zarr3=c.checkpoint_storage_use_zarr3,
    )
