"""The data set that fine-tuning takes when no data is named, as in MaxText.

It is not in post_train/sft.yml, where its splits would apply to every other data set too.
"""

from maxtext.configs import data_keys
from maxtext.configs.schema import Config

DEFAULT_DATA = "HuggingFaceH4/ultrachat_200k"
_NAMING_DATA = (
    *("hf_path", "hf_name", "hf_data_dir", "hf_train_files", "hf_eval_files"),
    *("train_files", "eval_files", "grain_train_files", "grain_eval_files"),
    *("dataset_path", "offline_data_dir"),
)


def with_default_data(c: Config) -> Config:
    """Returns the config with that data set if it names none, and with that data set's splits."""
    if not (c.use_sft and c.dataset_type == "hf"):
        return c
    if not any(getattr(c, key) for key in _NAMING_DATA):
        c = c.model_copy(update={"hf_path": DEFAULT_DATA})
    if c.hf_path != DEFAULT_DATA:
        return c
    splits = {}
    if c.train_split == "train" and not c.hf_train_files:  # It has no split of that name.
        splits["train_split"] = "train_sft"
    has_own = c.hf_eval_split or c.hf_eval_files or c.eval_fraction
    if (splits or data_keys.evaluates(c)) and not has_own:
        splits["hf_eval_split"] = "test_sft"
    return c.model_copy(update=splits)
