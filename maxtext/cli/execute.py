"""Runs a command that takes a config: loads it, refuses keys that would not act, and calls."""

import logging
import os
import pkgutil
import shlex
import time
from collections.abc import Sequence

from maxtext.cli import commands, process
from maxtext.cli.commands import Command, Trainer
from maxtext.configs import loader, overrides, rules, schema, unsupported_keys
from maxtext.errors import UserError
from maxtext.reporting import console
from maxtext.runtime import cluster, launchers

log = logging.getLogger(__name__)


def execute(command: Command, arguments: Sequence[str]) -> None:
    """Runs the command with its arguments: an optional job, an optional file, and `key=value`s."""
    began, command_line = time.monotonic(), _as_typed(command.name, arguments)
    trainers = commands.trainers()
    named = command if isinstance(command, Trainer) else trainers.get(command.job)
    if command.names_job and arguments and arguments[0] in trainers:
        named, arguments = trainers[arguments[0]], arguments[1:]
    if named:
        arguments = arguments or named.default_arguments
        loaded = loader.load(arguments, beneath=named.base_file, resumes=command is named)
    else:
        loaded = loader.load(arguments)
    config = loaded.config
    alone = bool(config.skip_jax_distributed_system or config.compile_topology)
    ignored = "" if alone or isinstance(command, Trainer) else _half_of_a_job()
    alone = alone or bool(ignored)
    console.start_logging(alone or cluster.place().index == 0)
    if ignored:
        log.warning("Running as a single process, as %s", ignored)
    _refuse_keys_of_others(command, named, loaded)
    if obstacles := rules.obstacles(config):
        raise UserError(obstacles[0])
    _log_keys(command, loaded)

    from maxtext.jobs.definition import Invocation  # Loads JAX.

    if command.runs_model and process.will_use_cpu(config.hardware):
        process.keep_freed_memory()
    if named:
        pkgutil.resolve_name(named.definition)().check_keys(config)
    if named is None or command.names_job:
        named = [trainer for trainer in trainers.values() if trainer.is_meant_by(config)][-1]
    invocation = Invocation(config, pkgutil.resolve_name(named.definition)(), command_line, began)
    with cluster.supervised(alone):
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


def _refuse_keys_of_others(command: Command, job: Trainer | None, loaded: loader.Loaded) -> None:
    """Raises UserError for a key that only another command reads.

    A command that names no job takes the keys of all jobs, so that any run's config can be reused.
    """
    jobs = [job] if job else commands.trainers().values()
    taken = {group for own in (command, *jobs) for group in own.keys}
    for owner in commands.with_config().values():
        for group in owner.keys:
            if group not in taken and (given := loaded.given(group)):
                raise UserError(f"{given[0]} is for `maxtext {owner.name}`; {owner.advice}")


def _log_keys(command: Command, loaded: loader.Loaded) -> None:
    config, trains = loaded.config, isinstance(command, Trainer)
    reasons = {key: unsupported_keys.why_unused(key) for key in loaded.unused}
    idle = rules.idle_keys(config)
    reasons |= {key: idle[key] for key in idle if loader.changed_keys(config, [key])}
    if trains and not config.sample_after_training:
        reasons |= dict.fromkeys(loaded.given(schema.Generating), unsupported_keys.FOR_INFERENCE)
    for reason in dict.fromkeys(reasons.values()):
        log.info("Unused, as %s: %s", reason, ", ".join(k for k in reasons if reasons[k] == reason))
    if trains and config.log_config:
        log.info("config: %s", " ".join(loader.changed_keys(config)))
