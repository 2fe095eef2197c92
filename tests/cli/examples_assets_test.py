"""Runs the example in each command's help, as it is shown."""

import re
import subprocess
import sys

import pytest

from maxtext.cli import commands
from tests import helpers


@pytest.mark.parametrize("command", commands.COMMANDS)
def test_the_example_runs_in_an_empty_folder(command, tmp_path):
    text = helpers.finish(helpers.start(command, "--help")).succeeded().out
    script = 'maxtext() { "$0" -m maxtext "$@"; }\n' + re.search("Example:\n((  .*\n)+)", text)[1]
    result = subprocess.run(
        ["bash", "-euc", script, sys.executable],
        cwd=tmp_path,
        env=helpers.environment(JAX_NUM_CPU_DEVICES=1, XLA_FLAGS=""),
        capture_output=True,
        errors="replace",
    )
    assert result.returncode == 0, script + result.stderr
