"""Runs a command that takes a config: has it examined, logs its keys, and calls."""

import logging
import os
import pkgutil
import shlex
import time
from collections.abc import Sequence

from maxtext.cli import process
from maxtext.cli.commands import Command, Trainer
from maxtext.cli.examine import examine
from maxtext.configs import loader, overrides
from maxtext.configs.rules import Stage
from maxtext.data.cache import usage
from maxtext.errors import UserError
from maxtext.io import hub
from maxtext.reporting import console
from maxtext.runtime import cluster, launchers

log = logging.getLogger(__name__)


@hub.asking_once()
def execute(command: Command, arguments: Sequence[str]) -> None:
    """Runs the command with its arguments: an optional job, an optional file, and `key=value`s."""
    began, command_line = time.monotonic(), _as_typed(command.name, arguments)
    verdict, trains = examine(command, arguments), isinstance(command, Trainer)
    if verdict.obstacles:
        first, *others = verdict.obstacles
        more = f". `maxtext check` lists {len(others)} more" if others and trains else ""
        raise UserError(first + more)
    config = verdict.config
    alone = bool(config.skip_jax_distributed_system or config.compile_topology)
    ignored = "" if alone or trains else _half_of_a_job()
    alone = alone or bool(ignored)
    console.start_logging(alone or cluster.place().index == 0)
    if ignored:
        log.warning("Running as a single process, as %s", ignored)
    for line in verdict.unused_lines():
        log.info(line)
    if trains and config.log_config:
        log.info("config: %s", " ".join(loader.changed_keys(config)))

    from maxtext.jobs.definition import Invocation  # Loads JAX.

    if command.stage >= Stage.MODEL and process.will_use_cpu(config.hardware):
        process.keep_freed_memory()
    job = pkgutil.resolve_name(verdict.job.definition)()
    with cluster.supervised(alone), usage.scope():
        invocation = Invocation(config, job, command_line, began, verdict.given)
        pkgutil.resolve_name(command.function)(invocation)


def _half_of_a_job() -> str:
    """Returns what the variables lack to describe a job, or "".

    A job's script often exports some of them before it runs a command that does not train.
    """
    try:
        cluster.place()
    except launchers.HalfOfAJob as error:
        return str(error).partition(", so ")[0]
    return ""


def _as_typed(command: str, arguments: Sequence[str]) -> str:
    """Returns the command for a shell, with the M_<KEY> variables as arguments, and no secret."""
    variables = [f"{name[2:].lower()}={x}" for name, x in os.environ.items() if name[:2] == "M_"]
    return shlex.join(["maxtext", command, *overrides.without_token([*arguments, *variables])])
