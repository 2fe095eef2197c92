"""Measures what the keys ask for, prints it, and writes it to output_file."""

import importlib.util
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from maxtext.commands import row_files
from maxtext.commands.evaluate import held_out, loss
from maxtext.configs import data_keys, loader, schema
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.builders import data, devices
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup

_OF_FILES = "eval_steps", "max_documents", "eval_data_columns", "eval_per_device_batch_size"
log = logging.getLogger(__name__)


def evaluate(invocation: Invocation) -> None:
    """Gives the loss on held-out data, the scores on tasks, or both if the keys name both."""
    config, given = invocation.config, invocation.given
    _check_keys(config)
    output = row_files.guarded_output(config, _is_own) if config.output_file else ""
    setup = Setup.for_weights(config)
    if has_files := held_out.is_asked_for(config, given) or not config.tasks:
        held_out.settle_keys(setup, given)
        _require_other_than_the_data(setup.config, output)
    elif unused := [key for key in _OF_FILES if key in loader.changed_names(config, Config)]:
        log.info(f"Unused, as only tasks are measured: {', '.join(unused)}. See task_limit")
    if config.tasks:
        from maxtext.commands.evaluate import tasks  # Loads lm-eval.

        loaded = tasks.Tasks(setup, given)
    results: dict[str, Any] = {}
    with devices.on_mesh(setup.config) as mesh:
        if has_files:
            results |= loss.measure(setup, given, mesh)
            _print(_loss_lines(results))
        if config.tasks:
            results |= loaded.run(mesh)
            _print(tasks.tables(results))
        if output and jax.process_index() == 0:
            storage.write(output, _as_json(results).encode())
            log.info(f"Wrote {output}")


def _check_keys(c: Config) -> None:
    c.require("eval", "load_parameters_path")
    if c.input_file:
        raise UserError("input_file is for `maxtext score` and `generate`; here, set eval_files")
    if c.overwrite_output and not c.output_file:
        log.info("Unused, as there is no output_file: overwrite_output")
    if c.tasks:
        if not importlib.util.find_spec("lm_eval"):
            raise UserError(
                "tasks needs lm-evaluation-harness, the `eval` extra: run `pip install '.[eval]'`"
            )
        return
    for key in loader.changed_names(c, schema.Tasks):
        raise UserError(f"{key} needs tasks; set that, or remove the key")
    if unused := loader.changed_names(c, schema.Generating):
        log.info(f"Unused, as there are no tasks: {', '.join(unused)}")


def _is_own(value: Any) -> bool:
    """Returns whether a value is what this command writes."""
    names = set(value) if isinstance(value, dict) else set()
    return names == set(loss.NAMES) or names >= {"results", "lm_eval_version", "eval"}


def _require_other_than_the_data(c: Config, output: str) -> None:
    if not (output and storage.exists(output)):
        return
    sources = data.find_sources(c, data_keys.files_split(c, "eval"))
    paths = {file.path for source in sources for file in source.files}
    if os.path.realpath(output) in map(os.path.realpath, paths):
        raise UserError(f"output_file={output} is among the files to measure; name another file")


def _loss_lines(results: Mapping[str, float]) -> str:
    return (
        f"loss        {results['loss']:.4f}\n"
        f"perplexity  {results['perplexity']:.3f}\n"
        f"accuracy    {results['accuracy']:.4f}\n"
        f"tokens      {results['tokens']}"
    )


def _print(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _as_json(results: Mapping[str, Any]) -> str:
    """Returns the results as strict JSON.

    A task's settings may hold functions, which become text, and its scores NaN, which becomes null.
    """

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    finite = json.loads(json.dumps(results, default=plain), parse_constant=lambda name: None)
    return json.dumps(finite, indent=1) + "\n"
