"""The name and the folder of a run, from its keys."""

import os
import re

from maxtext.configs.schema import Config
from maxtext.io import storage

DEFAULT_OUTPUT = "maxtext_output"
_TRAINING_FILES = {"files": "train_files", "grain": "grain_train_files", "hf": "hf_train_files"}


def run_name(c: Config) -> str:
    """Returns the run's name, with a short name of the training data in place of "{data}"."""
    return c.run_name.replace("{data}", re.sub(r"\W+", "_", name_of_data(c)).strip("_"))


def output_folder(c: Config) -> str:
    """Returns the absolute path of the folder that holds the runs' folders."""
    return storage.absolute(c.base_output_directory or DEFAULT_OUTPUT)


def run_folder(c: Config) -> str:
    """Returns the absolute path of the run's folder."""
    return f"{output_folder(c)}/{run_name(c)}"


def name_of_data(c: Config) -> str:
    """Returns the last plain part of the training data's path."""
    if c.dataset_type not in _TRAINING_FILES:
        return c.dataset_type
    parts = getattr(c, _TRAINING_FILES[c.dataset_type]).split("/")
    plain = [part for part in parts if re.search(r"\w", part) and "*" not in part]
    return os.path.splitext(plain[-1])[0] if plain else c.dataset_type
