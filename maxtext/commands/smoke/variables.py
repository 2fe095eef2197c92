"""Builds the environment of a smoke case, and a shell command that reproduces the case."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from maxtext.configs import overrides
from maxtext.reporting import environment


def _key_variables() -> dict[str, str]:
    """Returns the M_<KEY> variables, which set keys.

    The Hugging Face token is left out, so that it never appears on a command line.
    """
    found = {name: value for name, value in os.environ.items() if name.startswith("M_")}
    return {name: value for name, value in found.items() if "HF_ACCESS_TOKEN" not in name.upper()}


def as_keys() -> list[str]:
    """Returns the M_<KEY> variables as `key=value`, to go to the cases as any other key does."""
    return [f"{name[2:].lower()}={value}" for name, value in _key_variables().items()]


def of_a_case(added: Mapping[str, str]) -> dict[str, str]:
    """Returns a case's environment: ours and `added`, without the variables that became keys."""
    left_out = _key_variables()
    return {name: value for name, value in os.environ.items() if name not in left_out} | dict(added)


def shell_command(lines: Sequence[Sequence[str]], added: Mapping[str, str]) -> str:
    """Returns a command that trains with each line of arguments, in one new folder.

    It does the same in the shell that ran the suite as in a fresh one.
    """
    variables = environment.steering(of_a_case(added))
    # Bazel's program is shorter to name than the search path that it sets.
    stub, _, within = sys.argv[0].partition(".runfiles/")
    is_bazels = within.endswith("maxtext/__main__.py")
    program = [os.path.abspath(stub)] if is_bazels else [sys.executable, "-P", "-m", "maxtext"]
    if not is_bazels and "PYTHONPATH" in os.environ:
        variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
    unset = [word for name in _key_variables() for word in ("-u", name)]
    start = ["env", *unset, *(f"{name}={x}" for name, x in variables.items()), *program, "train"]
    public = map(overrides.without_token, lines)
    runs = (shlex.join([*start, *line]) + ' base_output_directory="$out"' for line in public)
    return " &&\n".join([f"cd {shlex.quote(os.getcwd())} && out=$(mktemp -d)", *runs])
