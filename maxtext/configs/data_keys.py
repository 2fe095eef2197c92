"""Works out from the config which keys name each split's data. It opens no file."""

from typing import Literal

from maxtext.configs.model_names import packaged_value
from maxtext.configs.schema import Config
from maxtext.data.sources import PYTHON_LIBRARY

Split = Literal["train", "eval"]
_FILE_KEYS = {"files": "{}_files", "grain": "grain_{}_files", "hf": "hf_{}_files"}
_DEMO_FILES = PYTHON_LIBRARY + "/*.py"
_FILE_BUILDERS = ("parquet", "json", "arrow", "csv", "text")


def item_name(c: Config) -> str:
    """Returns what a record of the job's data is called."""
    kinds = {"prompt": c.use_grpo, "pair": c.use_dpo, "example": c.use_sft, "document": True}
    return next(name for name, is_so in kinds.items() if is_so)


def has_documents(c: Config) -> bool:
    """Returns whether the data is read as for pre-training, and not as records of a fine-tune."""
    return item_name(c) == "document"


def takes_questions(c: Config) -> bool:
    """Returns whether `rl` reads questions as MaxText does: from dataset_name or hf_*_files."""
    return c.use_grpo and c.dataset_type == "hf" and not c.hf_path


def questions_name(c: Config, split: Split) -> str:
    """Returns the name on the hub of the data set that `rl` takes a split's questions from."""
    return (split == "eval" and c.eval_dataset_name) or c.dataset_name


def evaluates_at_ends(c: Config) -> bool:
    """Returns whether a run that evaluates does so before its first step and after its last."""
    if c.eval_at_ends is None:
        return not has_documents(c) or c.eval_fraction > 0
    return c.eval_at_ends


def evaluates(c: Config) -> bool:
    """Returns whether a run evaluates at all."""
    if c.use_grpo and not c.num_test_batches:
        return False
    has_files = (c.dataset_type == "files" and c.eval_files) or takes_questions(c)
    is_asked_for = c.eval_at_ends or c.eval_fraction > 0 or has_files
    return c.eval_interval > 0 or bool(is_asked_for and evaluates_at_ends(c))


def with_implied_type(c: Config) -> Config:
    """Returns the config with dataset_type=files, if train_files or eval_files is all its data."""
    replaces_questions = c.train_files and takes_questions(c)
    if replaces_questions or ((c.train_files or c.eval_files) and missing_key(c, "train")):
        return c.model_copy(update={"dataset_type": "files"})
    return c


def files_split(c: Config, split: Split) -> Split:
    """Returns the split whose keys name this split's files: "train" under eval_fraction."""
    return "train" if c.eval_fraction else split


def files_key(c: Config, split: Split) -> str:
    """Returns the key that names the split's files, for a dataset_type that has one."""
    return _FILE_KEYS[c.dataset_type].format(split)


def is_from_hub(c: Config) -> bool:
    """Returns whether hf_path names a data set on the hub, and not a format of files."""
    return c.dataset_type == "hf" and c.hf_path not in _FILE_BUILDERS


def is_the_demos(c: Config) -> bool:
    """Returns whether the training data is the demo's own."""
    return c.dataset_type == "files" and c.train_files == _DEMO_FILES


def missing_key(c: Config, split: Split) -> str:
    """Returns a key that would have to be set for the split to have data; empty if it has."""
    if c.dataset_type in ("synthetic", "custom"):
        return ""
    if takes_questions(c):
        keys = ["dataset_name", f"hf_{split}_files"]
    elif c.dataset_type == "tfds":
        keys = ["dataset_path"]
    elif is_from_hub(c):
        keys = ["hf_path"] if split == "train" else ["hf_eval_split", "hf_eval_files"]
    else:
        keys = [files_key(c, split)]
        if c.dataset_type == "hf" and split == "train":
            keys.append("hf_data_dir")
    return "" if any(getattr(c, key) for key in keys) else keys[0]


def named_splits(c: Config) -> list[Split]:
    """Returns the splits that have data. A default for evaluation counts if it is used."""
    has_own_key = c.dataset_type in _FILE_KEYS and not takes_questions(c)
    has_eval_files = has_own_key and not missing_key(c, "eval")
    return ["train", "eval"] if evaluates(c) or has_eval_files or c.eval_fraction else ["train"]


def unread_keys(c: Config, split: Split) -> dict[str, str]:
    """Returns the keys that name data for another dataset_type, each with that type."""
    if c.dataset_type == "custom":  # It may read any of them.
        return {}
    kinds = {template.format(split): kind for kind, template in _FILE_KEYS.items()}
    kinds |= {"dataset_path": "tfds", "hf_path": "hf"} if split == "train" else {}
    of_model = packaged_value(c.model_name, "dataset_path")
    given = (key for key in kinds if getattr(c, key) not in ("", _DEMO_FILES, of_model))
    return {key: kinds[key] for key in given if kinds[key] != c.dataset_type}
