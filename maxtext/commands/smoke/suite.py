"""Runs each case in a process of its own, so that no failure or hang stops the rest."""

import dataclasses
import json
import logging
import os
import shlex
import statistics
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxtext.commands.smoke import cases
from maxtext.commands.smoke.cases import Case
from maxtext.configs import loader, overrides
from maxtext.errors import RunError, UserError
from maxtext.io import storage
from maxtext.reporting import environment
from maxtext.reporting.pages import render

FORMAT_VERSION = 1
_API_NAMES = {"linen": "Linen", "nnx": "NNX"}
_CHANGED_LOSS, _SLOWER = 1e-4, 1.25  # As shares of the earlier figure.
_LOG_CHARACTERS = 20_000
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SuiteConfig:
    """The cases to run, and the options of `maxtext smoke`."""

    cases: Sequence[Case]
    apis: Sequence[str]
    keys: Sequence[str]
    folder: str
    page: str
    previous: str
    timeout_seconds: float


@dataclasses.dataclass
class Result:
    """One case under one API, as results.json stores it."""

    name: str
    api: str
    command: str
    folder: str
    passed: bool = False  # With no faults either, it has not run.
    faults: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0
    step_seconds: float | None = None  # The median.
    loss: float | None = None  # The last.
    changes: dict[str, str] = dataclasses.field(default_factory=dict)  # From an earlier result.
    log: str = ""
    log_link: str = ""


def run(suite: SuiteConfig) -> None:
    """Runs the cases, and writes the page after each. Raises RunError if any has failed."""
    earlier, page = _read_earlier(suite.previous), suite.page or f"{suite.folder}/index.html"
    loader.load(["steps=1", *suite.keys])  # A mistyped key is refused once, and at once.
    if any(
        key.partition("=")[0] in ("enable_nnx", "pure_nnx", "pure_nnx_decoder")
        for key in suite.keys
    ):
        raise UserError("the cases set the NNX keys themselves; give api=linen or api=nnx")
    devices = _devices()
    count, on_cpu = devices["count"], devices["platform"] == "cpu"
    keys = cases.with_defaults(suite.keys, count, on_cpu)
    variables = {"JAX_NUM_CPU_DEVICES": str(count)} if on_cpu else {}
    storage.require_writable(suite.folder, "base_output_directory")
    facts, results = _facts(suite, devices), {}
    for api in suite.apis:
        for case in suite.cases:
            same_run = [other for other in suite.cases if other.run_name == case.run_name]
            needed = same_run[:2] if case.resumes else same_run[:1]
            lines = [other.arguments(api, keys, count) for other in needed]
            folder = f"{suite.folder}/{api}/{case.run_name}"
            results[api, case.name] = Result(
                case.name, api, _shell_command(lines, variables), folder
            )
    for api in suite.apis:
        for case in suite.cases:
            result = results[api, case.name]
            path = _run_case(case, case.arguments(api, keys, count), variables, result, suite)
            result.log_link = urllib.parse.quote(os.path.relpath(path, os.path.dirname(page)))
            result.changes = _changes(result, earlier.get((api, case.name), {}))
            verdict = "FAILED: " + result.faults[0] if result.faults else "passed"
            log.info(f"{api} {case.name}: {verdict} ({result.seconds:.0f} s)")
            _write(suite, page, facts, list(results.values()))
    passed = sum(result.passed for result in results.values())
    print(f"{passed}/{len(results)} passed. See {page}")
    if passed < len(results):
        raise RunError(f"{len(results) - passed} of {len(results)} smoke cases failed")


def _python(*arguments: str) -> list[str]:
    return [sys.executable, "-P", *arguments]


def _environment(variables: dict[str, str]) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | variables


def _devices() -> dict[str, Any]:
    """Describes the devices, in another process: this one would keep them from the cases."""
    ask = f"import json, {environment.__name__} as e; print(json.dumps(e.devices()))"
    variables = _environment({"JAX_NUM_CPU_DEVICES": os.environ.get("JAX_NUM_CPU_DEVICES", "8")})
    answer = subprocess.run(_python("-c", ask), env=variables, capture_output=True, text=True)
    if answer.returncode:
        raise RunError(f"JAX does not start on this machine: {answer.stderr[-1000:]}")
    return json.loads(answer.stdout.splitlines()[-1])


def _run_case(
    case: Case, arguments: list[str], variables: dict[str, str], result: Result, suite: SuiteConfig
) -> Path:
    """Runs a case, fills in its result, and returns the path of its log."""
    folder, started = Path(result.folder), time.monotonic()
    arguments = [*arguments, f"base_output_directory={folder.parent}"]
    command, path = (
        _python("-m", "maxtext", "train", *arguments),
        folder.parent / f"{case.name}.log",
    )
    folder.parent.mkdir(exist_ok=True)
    try:
        with path.open("wb") as out:
            options: Any = {"env": _environment(variables), "stdout": out, "stderr": out}
            status = subprocess.run(command, timeout=suite.timeout_seconds, **options).returncode
    except subprocess.TimeoutExpired:
        status = None
    result.seconds, text = time.monotonic() - started, path.read_text(errors="replace")
    if status is None:
        result.faults = [f"it was ended after timeout_seconds={suite.timeout_seconds:g}"]
    elif status:
        said = text.strip().rpartition("\n")[2][:500]
        result.faults = [f"it ended with status {status}: {said}"]
    else:
        result.faults = list(cases.errors(case, loader.load(arguments).config, folder, text))
    result.passed, result.log = not result.faults, text[-_LOG_CHARACTERS:]
    if (count := text.count("completed step:")) and (own := cases.records(folder)[-count:]):
        result.loss = own[-1]["learning/loss"]
        result.step_seconds = statistics.median(r["perf/step_time_seconds"] for r in own)
    return path


def _shell_command(lines: Sequence[Sequence[str]], variables: dict[str, str]) -> str:
    """Returns a command that repeats a case in a new folder. A resume first saves again."""
    # Bazel's program is shorter to name than the search path that it sets.
    stub, _, within = sys.argv[0].partition(".runfiles/")
    is_bazels = within.endswith("maxtext/__main__.py")
    program = [os.path.abspath(stub)] if is_bazels else _python("-m", "maxtext")
    if not is_bazels and "PYTHONPATH" in os.environ:
        variables = variables | {"PYTHONPATH": os.environ["PYTHONPATH"]}
    start = ["env", *(f"{name}={value}" for name, value in variables.items()), *program, "train"]
    public = map(overrides.without_token, lines)
    runs = (shlex.join([*start, *line]) + ' base_output_directory="$out"' for line in public)
    return " &&\n".join([f"cd {shlex.quote(os.getcwd())} && out=$(mktemp -d)", *runs])


def _facts(suite: SuiteConfig, devices: dict[str, Any]) -> dict[str, str]:
    facts = environment.source() | {
        "Date": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
        "Run id": os.path.basename(suite.folder),
        "Hardware": "{count} x {kind} on {host}, {system}".format(**devices),
    }
    names = {"python": "Python", "jax": "JAX", "flax": "Flax", "optax": "Optax"}
    names["orbax-checkpoint"] = "Orbax"
    facts |= {names.get(name, name): version for name, version in environment.versions().items()}
    facts |= {f"{_API_NAMES[api]} flags": " ".join(cases.APIS[api]) for api in suite.apis}
    return (
        facts
        | {"Output": suite.folder}
        | ({"Compared with": suite.previous} if suite.previous else {})
    )


def _read_earlier(path: str) -> dict[tuple[str, str], dict[str, float]]:
    if not path:
        return {}
    path = storage.absolute(path)
    if storage.is_folder(path):
        path += "/results.json"
    try:
        found = json.loads(storage.read(path))
        if found["format_version"] > FORMAT_VERSION:
            raise ValueError("a later release wrote it")
        return {
            (r["api"], r["name"]): {k: float(r[k]) for k in ("loss", "step_seconds") if r[k]}
            for r in found["results"]
        }
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"previous={path} is not a smoke run's results.json: {error!r}") from None


def _changes(result: Result, earlier: dict[str, float]) -> dict[str, str]:
    changes, loss, seconds = {}, earlier.get("loss"), earlier.get("step_seconds")
    if loss and result.loss and abs(result.loss / loss - 1) > _CHANGED_LOSS:
        changes["loss"] = f"changed from {loss:.4f}"
    if seconds and result.step_seconds and result.step_seconds > _SLOWER * seconds:
        changes["step"] = f"{result.step_seconds / seconds:.1f}x slower"
    return changes


def _write(suite: SuiteConfig, page: str, facts: dict[str, str], results: list[Result]) -> None:
    listed = [dataclasses.asdict(result) for result in results]
    content = {"format_version": FORMAT_VERSION, "environment": facts, "results": listed}
    storage.write(f"{suite.folder}/results.json", json.dumps(content, indent=1).encode())
    by_api = {api: [result for result in results if result.api == api] for api in suite.apis}
    rows = list(zip(*by_api.values(), strict=True))
    render.write(page, "smoke.html", environment=facts, results=by_api, rows=rows, names=_API_NAMES)
