"""The table of commands, and what importing the package may do."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import maxtext
from maxtext.cli import commands
from maxtext.jobs.definition import JobDefinition
from tests import helpers

PACKAGE = Path(maxtext.__file__).parent


def test_every_row_names_a_function_and_has_a_bazel_target():
    for row in commands.COMMANDS.values():
        assert callable(pkgutil.resolve_name(row.function))
    for row in commands.trainers().values():
        assert issubclass(pkgutil.resolve_name(row.definition), JobDefinition)
    targets = re.search(r"for command in \[(.*?)\]", (PACKAGE / "BUILD").read_text(), re.DOTALL)[1]
    assert re.findall(r'"(.*)"', targets) == sorted(commands.COMMANDS)


@pytest.mark.parametrize(
    ("command", "key", "owner"),
    [
        ("train", "use_sft=True", "sft"),
        ("train", "student_overrides.head_dim=4", "distill"),
        ("sft", "distill_alpha=0.1", "distill"),
        ("plan sft", "distill_alpha=0.1", "distill"),
        ("distill", "input_file=a", "score"),
        ("generate", "export_dtype=float16", "export"),
    ],
)
def test_a_key_of_another_command_is_refused(command, key, owner):
    refusal = helpers.maxtext(*command.split(), key).refusal()
    assert f"{re.split('[.=]', key)[0]} is for `maxtext {owner}`" in refusal


@pytest.mark.parametrize("command", ["generate", "export", "score"])
def test_a_command_that_does_not_train_takes_the_keys_of_any_job(command):
    refusal = helpers.maxtext(command, "use_sft=True", "distill_alpha=0.1").refusal()
    assert "needs load_parameters_path" in refusal


@pytest.mark.parametrize("command", ["report", "smoke", "plan", "doctor"])
def test_help(command):
    assert f"usage: maxtext {command} " in helpers.maxtext(command, "-h").succeeded().out


IMPORTING = """
import gc, importlib, logging, os, pkgutil, signal, sys
from maxtext.cli.main import main
threshold = gc.get_threshold()
assert "jax" not in sys.modules, "a mistyped key would wait for JAX"
import flax.linen, jax, optax, orbax.checkpoint, qwix  # What these do is not ours to answer for.
sys.modules["lm_eval"] = None  # As where it is not installed.

def process():
    handlers = {name: logging.getLogger(name).handlers[:] for name in ("", "maxtext")}
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, signals, dict(jax.config.values), sys.stdout, sys.gettrace()

before = process()
import maxtext
for module in pkgutil.walk_packages(maxtext.__path__, "maxtext."):
    try:
        if module.name != "maxtext.__main__":
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:  # Only the modules for tasks may need that extra.
        assert error.name.startswith("lm_eval") and ".commands.evaluate." in module.name, error
assert process() == before
assert gc.get_threshold() == threshold and threshold[0] < 10_000
assert "EPATH_USE_TF" not in os.environ
"""


def test_importing_every_module_leaves_the_process_as_it_was(monkeypatch):
    monkeypatch.delenv("EPATH_USE_TF", raising=False)  # An earlier command has set it.
    environment = helpers.environment()
    result = subprocess.run([sys.executable, "-c", IMPORTING], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_private_modules_of_jax_and_qwix_are_imported_in_one_file():
    importers = {
        path.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        and re.search(r"\b(jax|flax|qwix)\._", ast.unparse(node))
    }
    assert importers == {"_compat.py"}
