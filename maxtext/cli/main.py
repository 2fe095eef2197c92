"""The entry point of the `maxtext` command: finds the subcommand in `commands.py`, and runs it."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import maxtext
from _maxtext_forest.clash import require_own_package
from maxtext.cli import help as command_help
from maxtext.cli import process
from maxtext.cli.commands import COMMANDS, Tool
from maxtext.cli.execute import execute
from maxtext.cli.options import help_topic
from maxtext.errors import UserError, exit_status, shorten
from maxtext.io import streams


def run(*command: str) -> NoReturn:
    """Runs the command line in `sys.argv`, and exits. `command` is put before those arguments."""
    require_own_package()
    # `bazel run` starts in its own tree, but relative paths mean the user's working folder.
    os.chdir(os.environ.pop("BUILD_WORKING_DIRECTORY", "."))
    streams.protect()
    process.hide_echoes_of_failures()
    status = main([*command, *sys.argv[1:]])
    if status:
        # Keep the error as the last line: libraries' threads may print while they shut down.
        streams.discard(sys.stderr.fileno())
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    process.tune()
    return exit_status(lambda: _dispatch(*arguments))


def _dispatch(name: str = "--help", *arguments: str) -> None:
    if name == "--version":
        print(f"maxtext {maxtext.__version__}")
    elif (topic := help_topic([name])) is not None:
        print(command_help.describe(None, topic))
    elif name not in COMMANDS:
        raise UserError(f"unknown command {shorten(name)}; choose from {', '.join(COMMANDS)}")
    elif isinstance(command := COMMANDS[name], Tool):
        pkgutil.resolve_name(command.function)(arguments)
    elif (topic := help_topic(arguments)) is not None:
        print(command_help.describe(command, topic))
    else:
        execute(command, arguments)
