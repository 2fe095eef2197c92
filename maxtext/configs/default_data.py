"""The data set that a job uses when the config names none, as in MaxText.

It is set here and not in the job's packaged file, because the names of its splits would then apply
to every other data set too.
"""

from typing import NamedTuple

from maxtext.configs import data_keys
from maxtext.configs.schema import Config

_NAMING_DATA = (
    *("hf_path", "hf_name", "hf_data_dir", "hf_train_files", "hf_eval_files"),
    *("train_files", "eval_files", "grain_train_files", "grain_eval_files"),
    *("dataset_path", "offline_data_dir"),
)


class DefaultData(NamedTuple):
    """A data set on the hub, its two splits, and the job that takes it."""

    path: str
    train_split: str
    eval_split: str
    job: str


def default_data(c: Config) -> DefaultData | None:
    """Returns the default of the config's job, if it has one."""
    if c.use_dpo:
        return DefaultData("Anthropic/hh-rlhf", "train", "test", "preference tuning")
    if c.use_sft:
        return DefaultData("HuggingFaceH4/ultrachat_200k", "train_sft", "test_sft", "fine-tuning")
    return None


def with_default_data(c: Config) -> Config:
    """Returns the config with that data set if it names none, and with that data set's splits."""
    if not (default := default_data(c)) or c.dataset_type != "hf":
        return c
    if not any(getattr(c, key) for key in _NAMING_DATA):
        c = c.model_copy(update={"hf_path": default.path})
    if c.hf_path != default.path:
        return c
    splits = {}
    if c.train_split == "train" and not c.hf_train_files:
        splits["train_split"] = default.train_split
    has_own = c.hf_eval_split or c.hf_eval_files or c.eval_fraction
    if (splits or data_keys.evaluates(c)) and not has_own:
        splits["hf_eval_split"] = default.eval_split
    return c.model_copy(update=splits)
