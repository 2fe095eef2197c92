"""Finds the subcommand and runs it."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import maxtext
from _maxtext_forest.clash import require_own_package
from maxtext.cli import process
from maxtext.cli.commands import COMMANDS, Tool
from maxtext.cli.execute import execute
from maxtext.cli.options import asks_for_help
from maxtext.configs.help import describe_keys
from maxtext.errors import UserError, exit_status, shorten
from maxtext.io import streams

_USAGE = "usage: maxtext {} [CONFIG.yml] [key=value ...]"


def run(*command: str) -> NoReturn:
    """Runs the process's own arguments, after `command` if one is given, and exits."""
    require_own_package()
    # `bazel run` starts in its own tree, and users mean the folder that they typed in.
    os.chdir(os.environ.pop("BUILD_WORKING_DIRECTORY", "."))
    streams.protect()
    process.hide_echoes_of_failures()
    status = main([*command, *sys.argv[1:]])
    if status:
        # The message stays the last line, whatever a library's threads say as they are torn down.
        streams.discard(sys.stderr.fileno())
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    process.tune()
    return exit_status(lambda: _dispatch(*arguments))


def _dispatch(name: str = "--help", *arguments: str) -> None:
    if name == "--version":
        print(f"maxtext {maxtext.__version__}")
    elif asks_for_help([name]):
        listed = "".join(f"  {row.name:16}{row.summary}\n" for row in COMMANDS.values())
        print(f"{_USAGE.format('COMMAND')}\n\nCommands:\n{listed}{describe_keys()}")
    elif name not in COMMANDS:
        raise UserError(f"unknown command {shorten(name)}; choose from {', '.join(COMMANDS)}")
    elif isinstance(command := COMMANDS[name], Tool):
        pkgutil.resolve_name(command.function)(arguments)
    elif asks_for_help(arguments):
        print(f"{_USAGE.format(name)}\n{describe_keys()}")
    else:
        execute(command, arguments)
