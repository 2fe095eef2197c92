"""The configs of the mesh, the step and the checkpoints, from the flat keys."""

import math
import os
import re

from jax.sharding import Mesh

from maxtext import storage
from maxtext.checkpoints.config import SaveConfig
from maxtext.configs import data
from maxtext.configs.schema import Config
from maxtext.errors import UserError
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
    path = c.tokenizer_path
    is_local = os.path.exists(path)  # Else it is on gs://, or a hub name.
    return c.public() | {"tokenizer_path": storage.absolute(path) if is_local else path}


def total_steps(c: Config) -> int:
    if c.steps == c.learning_rate_schedule_steps == -1:
        raise UserError("steps=-1 takes learning_rate_schedule_steps, which is -1 too; set either")
    return c.steps if c.steps > 0 else c.learning_rate_schedule_steps


def mesh_config(c: Config) -> MeshConfig:
    ici, dcn = ({a: getattr(c, f"{kind}_{a}_parallelism") for a in AXES} for kind in ("ici", "dcn"))
    return MeshConfig(ici, dcn, c.num_slices)


def batch_size(c: Config, split: data.Split, mesh: Mesh) -> int:
    """The rows of one step, over all devices."""
    if split == "train":
        return _microbatch_rows(c, "per_device_batch_size", mesh) * c.gradient_accumulation_steps
    return _microbatch_rows(
        c, "eval_" * bool(c.eval_per_device_batch_size) + "per_device_batch_size", mesh
    )


def _microbatch_rows(c: Config, key: str, mesh: Mesh) -> int:
    per_device = getattr(c, key)
    rows, shards = int(per_device * mesh.size + 1e-9), math.prod(mesh.shape[a] for a in ROWS)
    if rows == 0 or rows % shards:
        raise UserError(
            f"{key}={per_device:g} on {mesh.size} devices makes {per_device * mesh.size:g} rows, "
            f"which do not divide among {shards} data and fsdp shards; use a multiple of "
            f"{shards / mesh.size:g}, or raise ici_tensor_parallelism"
        )
    return rows


def step_config(c: Config) -> StepConfig:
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
    )
    return StepConfig(
        optimizer,
        clip_norm=c.gradient_clipping_threshold,
        microbatches=c.gradient_accumulation_steps,
        offload_optimizer=c.optimizer_memory_host_offload,
        dropout_seed=c.init_weights_seed,
    )


def save_config(c: Config) -> SaveConfig:
    return SaveConfig(
        f"{run_folder(c)}/checkpoints",
        in_background=c.async_checkpointing,
        keep=c.max_num_checkpoints_to_keep,
        use_ocdbt=c.checkpoint_storage_use_ocdbt,
        use_zarr3=c.checkpoint_storage_use_zarr3,
    )
