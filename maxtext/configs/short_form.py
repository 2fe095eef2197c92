"""Fills in keys that a short command may leave out: dataset_type, run_name and the batch sizes."""

import hashlib
import json
import os
import re

from maxtext.configs import data_keys, schema
from maxtext.configs.overrides import PACKAGED
from maxtext.configs.run_folder import name_of_data
from maxtext.configs.scale_keys import Pipelining
from maxtext.configs.schema import Config
from maxtext.configs.values import Setting, Settings

SFT_FILE, DPO_FILE, RL_FILE = (f"post_train/{job}.yml" for job in ("sft", "dpo", "rl"))
# What train_files means without a dataset_type, where MaxText's defaults would leave data out.
_WITH_OWN_FILES = {
    DPO_FILE: {"max_target_length": 1024},
    RL_FILE: {"num_batches": -1, "num_test_batches": -1},
}
_SIZES = "max_target_length", "per_device_batch_size"
_INSIDE_A_RUN = re.compile(r"items|model_params|checkpoints|best|\d+|\.*")
# A run is resumed with other values of these, so they must not change its name.
_NOT_IN_A_NAME = {
    *schema.Reporting.model_fields,
    *schema.Devices.model_fields,
    *Pipelining.model_fields,
    *schema.COMPILING_KEYS,
    *(key for key in schema.Checkpoints.model_fields if not key.startswith("load_")),
    *("run_name", "base_output_directory", "steps", "num_epoch", "restart_data", "lora.keep_base"),
    *("target_eval_loss", "early_stopping_patience", "keep_best_checkpoint", "remat_policy"),
    *("hf_access_token", "data_cache_dir", "grain_worker_count", "grain_num_threads"),
    *("stream_cache_gb", "stream_changed_files"),
}


def implied_keys(c: Config, given: Settings, job_file: str, needs_name: bool) -> Settings:
    """Returns the settings that follow from the given ones. `c` holds those and the defaults.

    `job_file` is the job's packaged file. A command with a dataset_type keeps MaxText's sizes.
    """
    is_sft = job_file == SFT_FILE
    implied: Settings = {}
    if key := next((key for key in c.automatic_sizes if key in given), ""):
        raise given[key].error(f"{key} is given, and automatic_sizes names it too; remove one")
    is_typed = "dataset_type" in given and not _is_packaged(given["dataset_type"])
    if not is_typed and (typed := data_keys.with_implied_type(c)).dataset_type != c.dataset_type:
        c, implied["dataset_type"] = typed, Setting(typed.dataset_type, "train_files")
        if is_sft and c.train_files and "automatic_sizes" not in given:
            sizes = [key for key in _SIZES if key not in given]
            implied["automatic_sizes"] = Setting(sizes, "train_files")
        usual = _WITH_OWN_FILES.get(job_file, {})
        implied |= {key: Setting(x, "train_files") for key, x in usual.items() if key not in given}
    if job_file == RL_FILE:
        implied |= _of_rl(c, given)
    weights = c.load_parameters_path or getattr(c, "lora.lora_restore_path")
    if needs_name and job_file in (SFT_FILE, DPO_FILE, RL_FILE) and weights:
        implied["run_name"] = Setting(_name(c, weights, given), "load_parameters_path")
    return implied


def _of_rl(c: Config, given: Settings) -> Settings:
    """Lets `steps` say how long a run is, and evaluates by default only if there is data for it."""
    own = {key for key, setting in given.items() if not _is_packaged(setting)}
    implied = {}
    if c.steps > 0 and "num_batches" not in own:
        implied["num_batches"] = Setting(-1, "steps")
    lacks_data = not c.eval_fraction and data_keys.missing_key(c, "eval")
    if not c.num_test_batches or (lacks_data and "eval_interval" not in own):
        implied["eval_interval"] = Setting(-1, "num_test_batches")
    elif c.eval_interval > 0 and "eval_start_step" not in own:  # One comes before step 0 anyway.
        implied["eval_start_step"] = Setting(c.eval_interval - 1, "eval_interval")
    return implied


def _is_packaged(setting: Setting) -> bool:
    return setting.origin.startswith(f"{PACKAGED}{os.sep}")


def _name(c: Config, weights: str, given: Settings) -> str:
    """Returns MODEL_DATA_DIGEST. The same command resumes its run, and another gets its own."""
    parts = [part for part in weights.split("/") if not _INSIDE_A_RUN.fullmatch(part)]
    words = [parts[-1] if parts else "model", name_of_data(c)]
    # The keys of generating decide what RL trains on, and in any other job only its last sample.
    left_out = _NOT_IN_A_NAME | (
        {"num_batches"} if c.use_grpo else {*schema.Generating.model_fields}
    )
    keys = {key: x for key, x in c.public().items() if key in given and key not in left_out}
    digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:6]
    return "_".join([*(re.sub(r"[^\w.-]+", "_", word)[:40] for word in words), digest])
