"""Rules for a job of the user's own. They do not run its file."""

from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.schema import Config

_NEEDING_FILES = "eval_fraction", "stream_data", "train_tokenizer", "automatic_sizes"


def obstacles(c: Config) -> Iterator[str]:
    """Refuses options that no class would read."""
    if c.custom_options and not c.custom_job:
        yield "custom_options sets attributes of a class; name its file with custom_job"


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses a data set of the user's own where there is none, or where files are needed."""
    if c.dataset_type != "custom":
        return
    if not c.custom_job:
        yield "dataset_type=custom takes the data set of a class; name its file with custom_job"
    if (item := data_keys.item_name(c)) in ("pair", "prompt"):
        yield f"dataset_type=custom cannot give this job its {item}s; set train_files"
    for key in _NEEDING_FILES:
        if getattr(c, key):
            yield f"{key} works on files, and dataset_type=custom has none; remove it"
