"""`maxtext.train`: any of the training commands, called from Python."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from maxtext.cli import commands
from maxtext.configs import screening
from maxtext.configs.run_folder import DEFAULT_OUTPUT, run_folder
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.jobs import train as train_job
from maxtext.python_api import calls, records
from maxtext.python_api.arguments import Arguments
from maxtext.reporting.trackers import METRICS


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` returns.

    Attributes:
      folder: The run's folder, with its checkpoints. `LanguageModel` and `load_parameters_path`
        take it as a model.
      history: A dict for each step of the whole run, earlier calls included, with its `"step"` and
        its metrics, such as `"learning/loss"`. A step that was evaluated also has
        `"eval/avg_loss"`, and an evaluation before training has the step -1.
    """

    folder: str
    history: list[dict[str, float]] = dataclasses.field(repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric."""
        return {name: value for step in self.history for name, value in step.items()}


def train(
    command: str = "train",
    config: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
    eval_data: Any = None,
    **keys: Any,
) -> Run:
    """Trains a model, as `maxtext COMMAND CONFIG key=value ...` does.

    If the run has a checkpoint already, it resumes. If it is finished, the call only returns its
    results. Ctrl-C saves the step in hand, and then raises KeyboardInterrupt.

    Args:
      command: `"train"`, `"sft"`, `"dpo"`, `"rl"` or `"distill"`.
      config: The path of a YAML file of keys.
      data: The training records, in place of `train_files`: a list of dicts, an Arrow table or a
        `datasets.Dataset`. They have the columns that a file would have. They are stored in the
        folder `_data` beside the run, so that later commands can read them too.
      eval_data: The held-out records, in place of `eval_files`.
      **keys: Any keys of the command line. A dict stands for dotted keys, as in
        `lora={"enable_lora": True, "lora_rank": 16}`. `custom_job` may also be a subclass of
        `JobDefinition`, and `reward_functions` a list of functions.

    Returns:
      The run's folder and metrics.

    Raises:
      UserError: for a mistake in the keys or the data.
      RuntimeError: if the run cannot go on, as when the loss is NaN or memory runs out, or after it
        has been saved because of SIGTERM or SIGHUP.
    """
    if not isinstance(command, str) or command not in (trainers := commands.trainers()):
        raise UserError(
            f"the first argument must be one of {', '.join(commands.trainers())}, not "
            f"{shorten(command)}. A YAML file is the second, and records are data="
        )
    with calls.call():
        given = Arguments.of(keys, config).words
        for name, key, own in ("data", "train_files", data), ("eval_data", "eval_files", eval_data):
            if own is not None:
                keys[key] = _as_files(name, own, keys.get(key) is not None, given)
        arguments = Arguments.of(keys, config)
        with calls.invoked(trainers[command], arguments.words, arguments.code) as invocation:
            train_job.train(invocation)
        folder = run_folder(invocation.config)
        return Run(folder, _history(f"{folder}/{METRICS}"))


def _as_files(name: str, data: Any, has_files: bool, words: list[str]) -> str | os.PathLike[str]:
    if has_files:
        raise UserError(f"{name} takes the place of the key that names its files; give only one")
    if isinstance(data, str | os.PathLike):
        return data
    output = screening.given_text("base_output_directory", words) or DEFAULT_OUTPUT
    return records.store(name, data, storage.absolute(output))


def _history(path: str) -> list[dict[str, float]]:
    """Returns a metrics file's records by step. A step made again replaces its first try."""
    steps: list[dict[str, float]] = []
    for record in _records(path):
        step = int(record["step"])
        is_training = "learning/loss" in record
        while steps and (steps[-1]["step"] > step or (is_training and steps[-1]["step"] == step)):
            steps.pop()
        if not steps or steps[-1]["step"] != step:
            steps.append({})
        steps[-1] |= {name: x for name, x in record.items() if name != "run_name"} | {"step": step}
    return steps


def _records(path: str) -> Iterator[dict[str, Any]]:
    for piece in storage.pieces(path):
        with piece.open() as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # A kill may have cut a line short.
                    yield json.loads(line)
