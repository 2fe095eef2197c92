"""Finds the subcommand and runs it."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import maxtext
from maxtext.configs.help import describe_keys
from maxtext.errors import UserError, exit_status, shorten
from maxtext.trainers import program

# Each is a module beside this one, with a `main`. That takes the config, but for the last three.
COMMANDS = {
    "train": "Pre-train a model, or resume. With no arguments: a small demo.",
    "sft": "Fine-tune a model on conversations, or on trees of tokens.",
    "distill": "Train a student on a teacher's predictions.",
    "teacher-logits": "Store a teacher's top logits, for `distill` without the teacher.",
    "generate": "Continue a prompt, or answer a user's turn.",
    "export": "Write a model as a Hugging Face folder.",
    "score": "Give each token of a JSON Lines file its log-probability.",
    "prepare": "Tokenise a job's data ahead of time.",
    "inspect": "Show what a job's data looks like as rows.",
    "plan": "Compile a job's step for any hardware, and say whether it fits.",
    "launch": "Run one of those above as several processes on this machine.",
    "report": "Write an HTML page about one run, or several.",
    "smoke": "Run MaxText's 26 smoke cases here, and write a page of the results.",
}
_WITHOUT_CONFIG = "launch", "report", "smoke"


def run() -> NoReturn:
    # `bazel run` starts in its own tree, and users mean the folder that they typed in.
    os.chdir(os.environ.pop("BUILD_WORKING_DIRECTORY", "."))
    sys.exit(main(sys.argv[1:]))


def main(arguments: Sequence[str]) -> int:
    return exit_status(lambda: _dispatch(*arguments))


def _dispatch(command: str = "--help", *arguments: str) -> None:
    def module() -> Any:
        # Imported this late, so that a mistyped key is answered without loading JAX.
        return importlib.import_module(f"maxtext.cli.{command.replace('-', '_')}")

    if command == "launch":
        module().main(arguments, [name for name in COMMANDS if name not in _WITHOUT_CONFIG])
    elif command in _WITHOUT_CONFIG and {"--help", "-h"} & set(arguments):
        print(module().__doc__)
    elif command in _WITHOUT_CONFIG:
        module().main(arguments)
    elif command in COMMANDS:
        program.execute(command, lambda config: module().main(config), arguments)
    elif command == "--version":
        print(f"maxtext {maxtext.__version__}")
    elif command in ("--help", "-h"):
        listed = "".join(f"  {name:16}{summary}\n" for name, summary in COMMANDS.items())
        print(f"{program.USAGE.format('COMMAND')}\n\nCommands:\n{listed}{describe_keys()}")
    else:
        raise UserError(f"unknown command {shorten(command)}; choose from {', '.join(COMMANDS)}")
