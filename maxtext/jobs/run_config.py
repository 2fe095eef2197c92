"""Builds the config of a run: its folder, its start, its checkpoints and its reports."""

import functools
import logging
import math
import os
from typing import Any

from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.directory import BASE_COPY, BEST, CHECKPOINTS
from maxtext.checkpoints.tokenizer_copy import PATH_KEYS
from maxtext.configs import data_keys, loader, saved_config, schema
from maxtext.configs.run_folder import output_folder, run_folder, run_name
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs import frozen_base, generation
from maxtext.jobs.builders import diloco, training
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.jobs.start import load_start
from maxtext.reporting import cuda_profiler, journal
from maxtext.run.config import (
    CheckpointConfig,
    EvalConfig,
    ProfileConfig,
    ReportConfig,
    RunConfig,
    StartConfig,
    WandbConfig,
)
from maxtext.run.job import Job
from maxtext.runtime import compiler_options, step_file

_RESERVED_NAMES = CHECKPOINTS, "set_aside"
_FOLDERS_OF_A_RUN = *_RESERVED_NAMES, "tensorboard", BEST, BASE_COPY
log = logging.getLogger(__name__)


def require_own_folder(c: Config) -> None:
    """Raises UserError if a new run would lie among the files that another moves or deletes."""
    folder = run_folder(c)
    if storage.exists(f"{folder}/{CHECKPOINTS}"):  # A run that has begun goes on.
        return
    parts = [part for part in folder.split("/") if part != "."]
    first_of_name = output_folder(c).count("/") + 1
    for index, part in enumerate(parts):
        if part not in _FOLDERS_OF_A_RUN:
            continue
        outer = "/".join(parts[:index])
        # Such a name is refused even before the outer run exists, which may come later.
        is_in_name = index > first_of_name and part in _RESERVED_NAMES
        if is_in_name or storage.exists(f"{outer}/{journal.FILE}"):
            raise UserError(
                f"run_name={c.run_name} would put this run inside {outer}/{part}, which belongs to "
                f"the run {outer}; choose another run_name or base_output_directory"
            )


def recorded_keys(c: Config) -> dict[str, Any]:
    """Returns the keys as a checkpoint keeps them, to be read from any working folder."""
    paths = {key: getattr(c, key) for key in PATH_KEYS}
    # The others are in a bucket, or names on the hub.
    local = {key: storage.absolute(path) for key, path in paths.items() if _is_local(path)}
    return c.public() | local


def _is_local(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def run_config(invocation: Invocation, setup: Setup, job: Job) -> RunConfig:
    """Returns the config of the job's run."""
    c, name = setup.config, run_name(setup.config)
    folder, compiled = run_folder(c), c.compiled_trainstep_file
    keys = recorded_keys(c) | {"steps": job.step.steps} | diloco.settled_keys(c, job.mesh)
    return RunConfig(
        name,
        folder,
        keys=keys,
        start=_start(setup, job),
        reports=_reports(setup, invocation, keys),
        checkpointing=_checkpointing(setup, folder) if c.enable_checkpointing else None,
        evaluation=_evaluation(invocation, setup, job),
        profiling=_profiling(c, job) if c.profiler else None,
        compiler_options=compiler_options.accepted(c.compile_xla_flags, job.mesh),
        step_file=step_file.read(storage.absolute(compiled)) if compiled else None,
        reuses_first_batch=c.reuse_example_batch,
        job_hooks=invocation.job.hooks(setup),
        hooks=[*diloco.hooks(job), *generation.sampling_hooks(setup)],
        owns_process=invocation.owns_process,
    )


def _start(setup: Setup, job: Job) -> StartConfig:
    c = setup.config
    return StartConfig(
        c.init_weights_seed,
        functools.partial(load_start, setup, job) if c.load_parameters_path else None,
        c.load_full_state_path,
        fixed_keys=schema.MODEL_KEYS,
        restart_data=c.restart_data,
        follows_changed_files=c.stream_changed_files,
        # A key that the saving release lacked had its default's meaning.
        default_keys=loader.defaults().public(),
        optimizer_keys=(*training.STATE_KEYS, *diloco.state_keys(c)),
        base_path=c.load_parameters_path,
        hub_token=c.hf_access_token,
    )


def _reports(setup: Setup, invocation: Invocation, keys: dict[str, Any]) -> ReportConfig:
    c = setup.config
    tokenizer = None if c.dataset_type == "synthetic" else setup.tokenizer
    wandb = WandbConfig(c.wandb_project_name, c.wandb_run_name or run_name(c))
    return ReportConfig(
        c.log_period,
        c.metrics_file,
        metric_files=c.gcs_metrics,
        config_text=saved_config.as_yaml(keys) if c.save_config_to_gcs else "",
        tensorboard=c.enable_tensorboard,
        wandb=wandb if c.enable_wandb else None,
        goodput_seconds=c.goodput_upload_interval_seconds if c.monitor_goodput else 0,
        final_goodput=c.enable_goodput_recording or c.monitor_goodput,
        command_line=invocation.command_line,
        began=invocation.began,
        vocabulary=tokenizer.vocabulary_digest if tokenizer else f"of {c.vocab_size} ids",
    )


def _profiling(c: Config, job: Job) -> ProfileConfig:
    device = job.mesh.local_devices[0]
    runtime = cuda_profiler.open_runtime(device) if c.profiler == "nsys" else None
    return ProfileConfig(c.skip_first_n_steps_for_profiler, c.profiler_steps, runtime)


def _checkpointing(setup: Setup, folder: str) -> CheckpointConfig:
    c = setup.config
    saving = SaveConfig(
        f"{folder}/{CHECKPOINTS}",
        in_background=c.async_checkpointing,
        keep=c.max_num_checkpoints_to_keep,
        use_ocdbt=c.checkpoint_storage_use_ocdbt,
        use_zarr3=c.checkpoint_storage_use_zarr3,
        tokenizer_files=setup.tokenizer_files,
    )
    return CheckpointConfig(
        saving,
        c.checkpoint_period,
        c.checkpoint_period_seconds,
        on_start=c.save_checkpoint_on_start,
        on_completion=c.save_checkpoint_on_completion,
        keeps_best=c.keep_best_checkpoint and data_keys.evaluates(c),
        base=frozen_base.base_config(setup),
    )


def _evaluation(invocation: Invocation, setup: Setup, job: Job) -> EvalConfig | None:
    c = setup.config
    if not data_keys.evaluates(c):
        if c.eval_files:
            log.warning("eval_files is not read, as eval_interval is not positive")
        return None
    return EvalConfig(
        invocation.job.loader(setup, "eval", job.mesh),
        c.eval_interval,
        c.eval_start_step,
        max_batches=c.eval_steps if c.eval_steps > 0 else math.inf,
        target_loss=c.target_eval_loss,
        at_ends=data_keys.evaluates_at_ends(c),
        patience=c.early_stopping_patience,
        min_delta=c.early_stopping_min_delta,
    )
