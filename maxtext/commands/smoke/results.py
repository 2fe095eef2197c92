"""The results of a smoke run: results.json, its page, and what changed since an earlier one."""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence

from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.reporting.pages import render

FORMAT_VERSION = 2
API_NAMES = {"linen": "Linen", "nnx": "NNX"}
_CHANGED_LOSS, _SLOWER = 1e-4, 1.25  # As shares of the earlier figure.


@dataclasses.dataclass
class Result:
    """One case under one API, as results.json stores it."""

    name: str
    api: str
    command: str
    folder: str
    passed: bool = False
    faults: list[str] = dataclasses.field(default_factory=list)
    interrupted: bool = False  # A signal ended the suite while this case ran.
    seconds: float = 0
    step_seconds: float | None = None  # The median.
    loss: float | None = None  # The last.
    changes: dict[str, str] = dataclasses.field(default_factory=dict)  # From an earlier result.
    log: str = ""
    log_link: str = ""

    @property
    def state(self) -> str:
        """One of "passed", "failed", "interrupted" and "not run"."""
        if self.passed:
            return "passed"
        if self.faults:
            return "failed"
        return "interrupted" if self.interrupted else "not run"


def write(
    folder: str, page: str, state: str, environment: Mapping[str, str], results: Sequence[Result]
) -> None:
    """Writes results.json into the folder, and the page.

    `state` is "running", "finished", or such as "interrupted by SIGTERM".
    """
    content = {
        "format_version": FORMAT_VERSION,
        "state": state,
        "environment": environment,
        "results": [dataclasses.asdict(result) for result in results],
    }
    storage.write(f"{folder}/results.json", json.dumps(content, indent=1).encode())
    by_api: dict[str, list[Result]] = {}
    for result in results:
        by_api.setdefault(result.api, []).append(result)
    render.write(
        page,
        "smoke.html",
        state=state,
        environment=environment,
        results=by_api,
        rows=list(zip(*by_api.values(), strict=True)),
        names=API_NAMES,
        now=time.time(),
    )


def read_earlier(path: str) -> dict[tuple[str, str], dict[str, float]]:
    """Returns the loss and step time in a results.json or its folder, by API and case."""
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


def changes(result: Result, earlier: Mapping[str, float]) -> dict[str, str]:
    """Returns a phrase for a "loss" that has moved, and for a "step" that has become slower."""
    found, loss, seconds = {}, earlier.get("loss"), earlier.get("step_seconds")
    if loss and result.loss and abs(result.loss / loss - 1) > _CHANGED_LOSS:
        found["loss"] = f"changed from {loss:.4f}"
    if seconds and result.step_seconds and result.step_seconds > _SLOWER * seconds:
        found["step"] = f"{result.step_seconds / seconds:.1f}x slower"
    return found
