"""What every command does around its job: help, the config, logging and the exit status."""

import io
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from _maxtext_forest.clash import require_own_package
from maxtext.configs import loader, overrides, schema
from maxtext.configs.help import describe_keys
from maxtext.configs.schema import Config
from maxtext.errors import UserError, exit_status
from maxtext.reporting import console
from maxtext.runtime import cluster

USAGE = "usage: maxtext {} [CONFIG.yml] [key=value ...]"
# The commands that train, with the packaged file that each starts from.
_JOBS = {"train": "", "sft": "post_train/sft.yml", "distill": loader.DISTILLATION}
_ABOUT_A_JOB = ("plan", "prepare", "inspect")  # These may name one first, as in `plan sft`.
log = logging.getLogger(__name__)


def execute(command: str, job: Callable[[Config], None], arguments: Sequence[str]) -> None:
    if {"--help", "-h"} & set(arguments):
        print(USAGE.format(command) + "\n" + describe_keys())
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack some of a text's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    invocation = schema.Invocation(_as_typed(command, arguments))
    job_name = "distill" if command == "teacher-logits" else command
    if command in _ABOUT_A_JOB and arguments and arguments[0] in _JOBS:
        job_name, *arguments = arguments
    arguments = ["demo.yml"] if job_name == "train" and not arguments else arguments
    loaded = loader.load(arguments, beneath=_JOBS.get(job_name, ""))
    config = loaded.config.invoked_as(invocation)
    console.start_logging(config.skip_jax_distributed_system or cluster.place().index == 0)
    _require_keys_to_act(command, config)
    _require_distilling_to_act(command, job_name, loaded)
    unused = loaded.unused
    if command in _JOBS and not config.sample_after_training:
        unused += _given(config, schema.Generating)
    if unused:
        log.info("Unused, as they concern only inference: %s", ", ".join(unused))
    if config.log_config and command in _JOBS:
        log.info("config: %s", " ".join(loader.changed_keys(config)))
    with cluster.supervised():
        job(config)


def _as_typed(command: str, arguments: Sequence[str]) -> str:
    variables = [f"{name[2:].lower()}={x}" for name, x in os.environ.items() if name[:2] == "M_"]
    return shlex.join(["maxtext", command, *overrides.without_token([*arguments, *variables])])


def _given(config: Config, group: type[schema.Keys]) -> list[str]:
    return [
        pair.partition("=")[0] for pair in loader.changed_keys(config, list(group.model_fields))
    ]


def _require_keys_to_act(command: str, config: Config) -> None:
    if command != "score" and (config.input_file or config.output_file):
        raise UserError("input_file and output_file are for `maxtext score`; try train_files")
    for key in _given(config, schema.Exporting) if command != "export" else []:
        raise UserError(f"{key} is for `maxtext export`")
    for key in _given(config, schema.FineTuning) if command == "train" else []:
        raise UserError(f"{key} is for `maxtext sft`; run that, with the same arguments")
    if command in ("distill", "teacher-logits") and not config.use_sft:
        for key in _given(config, schema.FineTuning):
            raise UserError(f"{key} needs use_sft=True: start from post_train/distillation-sft.yml")
    if command == "sft" and not config.use_sft:
        raise UserError("use_sft=False is `maxtext train`; run that, or remove the key")


def _require_distilling_to_act(command: str, job_name: str, loaded: loader.Loaded) -> None:
    config = loaded.config
    if job_name == "distill" and not config.is_distillation:
        raise UserError(
            "there is no teacher: set teacher_overrides.load_parameters_path to its weights"
            + ", or offline_data_dir to its stored logits" * (command != "teacher-logits")
        )
    if job_name in ("train", "sft"):
        for key in _given(config, schema.Distilling) + ["student_overrides"] * loaded.has_overrides:
            raise UserError(f"{key} is for `maxtext distill`; run that, or remove the key")
    if command == "distill" and "top_k" in _given(config, schema.Distilling):
        log.warning("top_k acts only in `maxtext teacher-logits`")
    if command in ("prepare", "inspect") and config.offline_data_dir:
        log.warning("offline_data_dir is not read: this is the data that its rows are made from")


def run_as_module(command: str, job: Callable[[Config], None]) -> NoReturn:
    """For `python -m`, at MaxText's module paths."""
    require_own_package()
    sys.exit(exit_status(lambda: execute(command, job, sys.argv[1:])))
