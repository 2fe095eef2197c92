"""What a short command leaves out: the kind of its data, and for `sft` its name and its sizes."""

import hashlib
import json
import os
import re

from maxtext.configs import data_keys, schema
from maxtext.configs.overrides import PACKAGED
from maxtext.configs.run_folder import name_of_data
from maxtext.configs.schema import Config
from maxtext.configs.values import Setting, Settings

SFT_FILE = "post_train/sft.yml"
_SIZES = "max_target_length", "per_device_batch_size"
_INSIDE_A_RUN = re.compile(r"items|model_params|checkpoints|best|\d+|\.*")
# A run is resumed with other values of these, so they must not change its name.
_NOT_IN_A_NAME = {
    *schema.Reporting.model_fields,
    *schema.Devices.model_fields,
    *schema.Generating.model_fields,
    *schema.COMPILING_KEYS,
    *(key for key in schema.Checkpoints.model_fields if not key.startswith("load_")),
    *("run_name", "base_output_directory", "steps", "num_epoch", "restart_data", "lora.keep_base"),
    *("target_eval_loss", "early_stopping_patience", "keep_best_checkpoint", "remat_policy"),
    *("hf_access_token", "data_cache_dir", "grain_worker_count", "grain_num_threads"),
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
    weights = c.load_parameters_path or getattr(c, "lora.lora_restore_path")
    if needs_name and is_sft and weights:
        implied["run_name"] = Setting(_name(c, weights, given), "load_parameters_path")
    return implied


def _is_packaged(setting: Setting) -> bool:
    return setting.origin.startswith(f"{PACKAGED}{os.sep}")


def _name(c: Config, weights: str, given: Settings) -> str:
    """Returns MODEL_DATA_DIGEST. The same command resumes its run, and another gets its own."""
    parts = [part for part in weights.split("/") if not _INSIDE_A_RUN.fullmatch(part)]
    words = [parts[-1] if parts else "model", name_of_data(c)]
    keys = {key: x for key, x in c.public().items() if key in given and key not in _NOT_IN_A_NAME}
    digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:6]
    return "_".join([*(re.sub(r"[^\w.-]+", "_", word)[:40] for word in words), digest])
