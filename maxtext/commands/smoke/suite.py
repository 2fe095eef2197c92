"""Runs each case in a process of its own, so that no failure or hang stops the rest."""

import dataclasses
import json
import logging
import math
import os
import signal
import statistics
import tempfile
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maxtext.commands import child
from maxtext.commands.smoke import cases, results, variables
from maxtext.commands.smoke.cases import Case
from maxtext.commands.smoke.results import Result
from maxtext.configs import loader
from maxtext.errors import RunError, Stopped, UserError
from maxtext.io import storage
from maxtext.reporting import environment

_LOG_CHARACTERS = 20_000
_API_KEYS = "enable_nnx", "pure_nnx", "pure_nnx_decoder"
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


@dataclasses.dataclass(frozen=True)
class _Planned:
    """A case under one API: its arguments, its environment, and the result to fill in."""

    case: Case
    arguments: list[str]
    variables: Mapping[str, str]
    result: Result


def run(suite: SuiteConfig) -> None:
    """Runs the cases, and writes the page before the first and after each.

    Raises:
      RunError: if a case has failed.
      Stopped: if a signal ended the suite early.
    """
    earlier = results.read_earlier(suite.previous) if suite.previous else {}
    given = _given_keys(suite)
    with child.noting_signals() as signals:
        devices = _devices(signals)
        planned = _plan(suite, given, devices)
        storage.require_writable(suite.folder, "base_output_directory")
        facts, outcomes = _facts(suite, devices), [each.result for each in planned]
        for each in planned:
            if signals:
                break
            results.write(suite.folder, suite.page, "running", facts, outcomes)
            _run_case(each, suite, signals)
            result = each.result
            result.changes = results.changes(result, earlier.get((result.api, result.name), {}))
            verdict = "FAILED: " + result.faults[0] if result.faults else result.state
            log.info(f"{result.api} {result.name}: {verdict} ({result.seconds:.0f} s)")
        passed = sum(result.passed for result in outcomes)
        failed = sum(bool(result.faults) for result in outcomes)
        left = len(outcomes) - passed - failed
        state = f"interrupted by {signal.Signals(signals[0]).name}" if left else "finished"
        results.write(suite.folder, suite.page, state, facts, outcomes)
    if left:
        counts = f"{passed} passed, {failed} failed and {left} did not run to the end"
        raise Stopped(signals[0], f"of {len(outcomes)} cases, {counts}. See {suite.page}")
    print(f"{passed}/{len(outcomes)} passed. See {suite.page}")
    if failed:
        raise RunError(f"{failed} of {len(outcomes)} smoke cases failed")


def _given_keys(suite: SuiteConfig) -> list[str]:
    """Returns the user's keys, from arguments and variables. A wrong one is refused at once."""
    keys = [*suite.keys, *variables.as_keys()]
    names = {key.partition("=")[0] for key in keys}
    loader.load(suite.keys if "steps" in names else ["steps=1", *suite.keys])
    if names.intersection(_API_KEYS):
        raise UserError("the cases set the NNX keys themselves; give api=linen or api=nnx")
    return keys


def _devices(signals: Sequence[int]) -> dict[str, Any]:
    """Describes the devices, in another process: this one would keep them from the cases."""
    ask = f"import json, {environment.__name__} as e; print('\\nfound', json.dumps(e.devices()))"
    own = variables.of_a_case({"JAX_NUM_CPU_DEVICES": os.environ.get("JAX_NUM_CPU_DEVICES", "8")})
    with tempfile.TemporaryFile() as output:
        status = child.run_python(["-c", ask], own, output, math.inf, signals)
        output.seek(0)
        said = output.read().decode(errors="replace")
    if signals:
        raise Stopped(signals[0], "no case had begun")
    if status:
        raise RunError(
            f"JAX does not start on this machine: {child.describe_failure(status, said)}"
        )
    return json.loads(said.rpartition("\nfound ")[2].splitlines()[0])


def _plan(suite: SuiteConfig, given: Sequence[str], devices: Mapping[str, Any]) -> list[_Planned]:
    count, on_cpu = devices["count"], devices["platform"] == "cpu"
    added = {"JAX_NUM_CPU_DEVICES": str(count)} if on_cpu else {}
    own = variables.of_a_case(added)
    keys = cases.with_defaults(given, own, count, on_cpu)
    planned = []
    for api in suite.apis:
        for case in suite.cases:
            same_run = [other for other in suite.cases if other.run_name == case.run_name]
            needed = same_run[:2] if case.resumes else same_run[:1]  # A resume first saves again.
            lines = [other.arguments(api, keys, count) for other in needed]
            folder = f"{suite.folder}/{api}/{case.run_name}"
            result = Result(case.name, api, variables.shell_command(lines, added), folder)
            arguments = [*lines[-1], f"base_output_directory={suite.folder}/{api}"]
            planned.append(_Planned(case, arguments, own, result))
    return planned


def _run_case(planned: _Planned, suite: SuiteConfig, signals: Sequence[int]) -> None:
    """Runs a case, and fills in its result."""
    result, started = planned.result, time.monotonic()
    folder, path = Path(result.folder), Path(suite.folder, result.api, f"{result.name}.log")
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as output:
        command = ["-m", "maxtext", "train", *planned.arguments]
        status = child.run_python(
            command, planned.variables, output, suite.timeout_seconds, signals
        )
    result.seconds, text = time.monotonic() - started, path.read_text(errors="replace")
    result.log = text[-_LOG_CHARACTERS:]
    if not storage.is_remote(suite.page):
        result.log_link = urllib.parse.quote(os.path.relpath(path, os.path.dirname(suite.page)))
    if signals and status != 0:  # A scheduler signals the case too, so its status says nothing.
        result.interrupted = True
        return
    if status is None:
        result.faults = [f"it was ended after timeout_seconds={suite.timeout_seconds:g}"]
    elif status:
        result.faults = [child.describe_failure(status, text)]
    else:
        config = loader.load(planned.arguments, planned.variables).config
        result.faults = list(cases.errors(planned.case, config, folder, text))
    result.passed = not result.faults
    if (count := text.count("completed step:")) and (own := cases.records(folder)[-count:]):
        result.loss = own[-1]["learning/loss"]
        result.step_seconds = statistics.median(r["perf/step_time_seconds"] for r in own)


def _facts(suite: SuiteConfig, devices: Mapping[str, Any]) -> dict[str, str]:
    facts = environment.source() | {
        "Date": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
        "Run id": os.path.basename(suite.folder),
        "Hardware": "{count} x {kind} on {host}, {system}".format(**devices),
    }
    names = {"python": "Python", "jax": "JAX", "flax": "Flax", "optax": "Optax"}
    names["orbax-checkpoint"] = "Orbax"
    facts |= {names.get(name, name): version for name, version in environment.versions().items()}
    facts |= {f"{results.API_NAMES[api]} flags": " ".join(cases.APIS[api]) for api in suite.apis}
    facts["Output"] = suite.folder
    if suite.previous:
        facts["Compared with"] = suite.previous
    return facts
