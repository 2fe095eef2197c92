"""Runs a command that takes a config: checks its keys, logs them, and calls its function."""

import contextlib
import logging
import os
import pkgutil
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from maxtext.cli import commands, process
from maxtext.cli.commands import Command, Trainer
from maxtext.cli.examine import Verdict, examine
from maxtext.configs import loader, overrides, screening
from maxtext.configs.rules import Stage
from maxtext.data.cache import usage
from maxtext.errors import UserError
from maxtext.io import hub
from maxtext.models import families
from maxtext.reporting import console
from maxtext.runtime import cluster, launchers

if TYPE_CHECKING:  # A mistyped key is answered without loading JAX.
    from maxtext.jobs.custom import CustomJob
    from maxtext.jobs.definition import Invocation

log = logging.getLogger(__name__)


def execute(command: Command, arguments: Sequence[str]) -> None:
    """Runs the command with its arguments: an optional job, an optional file, and `key=value`s."""
    with invoked(command, arguments, owns_process=True) as invocation:
        pkgutil.resolve_name(command.function)(invocation)


@contextlib.contextmanager
def invoked(
    command: Command, arguments: Sequence[str], owns_process: bool
) -> Iterator["Invocation"]:
    """Yields what a command's function is called with. It must be called inside the context.

    The command line and the Python API both come this way. Only the first `owns_process`.
    """
    began, command_line = time.monotonic(), _as_typed(command.name, arguments)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hub.asking_once())
        if custom := _custom_job(command, arguments):
            stack.enter_context(families.added(custom.definition.families))
        verdict = examine(command, arguments)
        alone = _start(command, verdict)

        from maxtext.jobs.definition import Invocation

        config = verdict.config
        if owns_process and command.stage >= Stage.MODEL and process.will_use_cpu(config.hardware):
            process.keep_freed_memory()
        packaged = pkgutil.resolve_name(verdict.job.definition)
        job = custom.laid_over(packaged, config.custom_options) if custom else packaged()
        if custom:
            custom.log_use(config, trains=command.stage >= Stage.STEP)
        with cluster.supervised(alone), usage.scope():
            yield Invocation(config, job, command_line, began, verdict.given, owns_process)


def _custom_job(command: Command, arguments: Sequence[str]) -> "CustomJob | None":
    """Runs the file that custom_job names. That comes first, as it may add a model family."""
    names_job = command.names_job and arguments and arguments[0] in commands.trainers()
    if not (named := screening.given_text("custom_job", arguments[1:] if names_job else arguments)):
        return None
    from maxtext.jobs.custom import CustomJob

    return CustomJob.load(named)


def _start(command: Command, verdict: Verdict) -> bool:
    """Refuses the command, or starts its log. Returns whether it runs as a single process."""
    config, trains = verdict.config, isinstance(command, Trainer)
    if verdict.obstacles:
        first, *others = verdict.obstacles
        more = f". `maxtext check` lists {len(others)} more" if others and trains else ""
        raise UserError(first + more)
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
    return alone


def _half_of_a_job() -> str:
    """Returns which of a launcher's variables are missing, if only some are set; else "".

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
