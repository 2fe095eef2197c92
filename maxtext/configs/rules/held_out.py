"""Rules for eval_fraction."""

from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.schema import Config

_OF_EVALUATION_FILES = "eval_data_columns", "tokenize_eval_data", "eval_dataset_name", "eval_split"


def obstacles(c: Config) -> Iterator[str]:
    """Refuses a fraction of data that has no content, or beside other data for evaluation."""
    if not c.eval_fraction:
        return
    fraction = f"eval_fraction={c.eval_fraction:g}"
    named = ["eval_files", "grain_eval_files", "hf_eval_files", "hf_eval_split"]
    if c.dataset_type == "synthetic":
        yield (
            f"{fraction} holds out documents, and dataset_type=synthetic has none; set "
            "dataset_type=files and train_files, or remove eval_fraction"
        )
    elif key := next((key for key in named if getattr(c, key)), ""):
        yield f"{fraction} and {key} both say what to evaluate on; keep one of them"
    elif c.offline_data_dir and (key := data_keys.missing_key(c, "train")):
        yield (
            f"{fraction} needs the data that offline_data_dir was made from, as that folder has "
            f"only the rows to train on; set {'train_files' if key == 'hf_path' else key}"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys that say how to read files for evaluation, if there are none."""
    why = "eval_fraction takes the held-out data from the training files"
    return dict.fromkeys(_OF_EVALUATION_FILES, why) if c.eval_fraction else {}
