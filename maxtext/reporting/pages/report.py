"""The HTML report of one run, or of several side by side."""

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.reporting import journal, trackers
from maxtext.reporting.pages import render, series
from maxtext.reporting.pages.series import Series

MAX_RUNS = 32
_POINTS, _POINTS_OF_ALL_RUNS, _MARKS = 600, 6000, 200
_QUIET_SECONDS = 300  # A running job writes to its journal at least once a minute.
_LOSS, _EVAL, _SPEED = "learning/loss", "eval/avg_loss", "perf/per_device_tokens_per_sec"
_TOKENS, _MFU, _TFLOPS = "learning/total_weights", "perf/mfu", "perf/per_device_tflops_per_sec"
_LAST, _TYPICAL = {"loss": _LOSS, "eval": _EVAL}, {"speed": _SPEED, "mfu": _MFU}
_CHARTS = {
    _LOSS: "Training loss",
    _EVAL: "Evaluation loss",
    "distill/kl_div_T1": "KL from the teacher",
    "distill/hard_loss": "Student's cross entropy",
    "learning/current_learning_rate": "Learning rate",
    "learning/raw_grad_norm": "Gradient norm, before clipping",
    _SPEED: "Tokens/s per device",
    _MFU: "MFU, %",
    _TFLOPS: "TFLOP/s per device",
}


@dataclasses.dataclass
class RunHistory:
    """What a run's folder records: its starts, and its metrics by name."""

    name: str
    folder: str
    starts: list[journal.Attempt]
    series: dict[str, Series]

    @property
    def facts(self) -> dict[str, Any]:
        """The "start" event of the latest start, with its config and versions."""
        return self.starts[-1].facts if self.starts else {}

    @property
    def state(self) -> str:
        """The outcome of the latest start, or else whether it still seems to be running."""
        if not self.starts:
            return "unknown"
        if self.starts[-1].outcome:
            return self.starts[-1].outcome
        is_recent = time.time() - self.starts[-1].time < _QUIET_SECONDS
        return "running" if is_recent else "killed, or stalled"

    @property
    def spent(self) -> dict[str, float]:
        """The seconds of all starts, by activity."""
        return journal.time_spent(self.starts)

    @property
    def figures(self) -> dict[str, float]:
        """The number of steps and tokens so far, the latest losses, and the median speeds."""
        values = {name: s.values for name, s in self.series.items()}
        found: dict[str, Any] = {
            "steps": self.series[_LOSS].steps[-1] + 1 if _LOSS in values else 0,
            "tokens": np.sum(values.get(_TOKENS, 0)),
        }
        found |= {key: values[name][-1] for key, name in _LAST.items() if name in values}
        return found | {key: np.median(values[n]) for key, n in _TYPICAL.items() if n in values}

    def marks(self) -> dict[str, list[int]]:
        """Returns the steps of checkpoints and of restarts, thinned to what a chart can show."""
        kept = (journal.kept_checkpoints(self.starts, i) for i in range(len(self.starts)))
        steps = {
            "checkpoints": sorted(set().union(*kept)),
            "restarts": [start.first_step for start in self.starts[1:]],
        }
        return {name: some[:: 1 + len(some) // _MARKS] for name, some in steps.items()}


def write_report(names: Sequence[str], path: str) -> None:
    """Writes the report of some runs to `path`.

    Each name is a run's folder, or the name of one in ./maxtext_output.
    """
    if len(names) > MAX_RUNS:
        raise UserError(f"a report takes up to {MAX_RUNS} runs, not {len(names)}")
    folders = list(dict.fromkeys(map(_locate, names)))
    # Names are as short as they can be while they differ.
    root = os.path.dirname(os.path.commonprefix(folders))  # noqa: RUF071
    runs = [_read(folder.removeprefix(root).lstrip("/"), folder) for folder in folders]
    present = {name for run in runs for name in run.series}
    shown = [
        name for name in _CHARTS if name in present and (name != _TFLOPS or _MFU not in present)
    ]
    points = min(_POINTS, _POINTS_OF_ALL_RUNS // len(runs))
    drawn = [
        {"name": run.name, **run.marks()}
        | {"series": {n: series.thinned(run.series[n], points) for n in shown if n in run.series}}
        for run in runs
    ]
    render.write(
        path,
        "report.html",
        runs=runs,
        charts={name: _CHARTS[name] for name in shown},
        drawn=drawn,
        differences=_differences(runs),
        activities=journal.ACTIVITIES,
        now=time.time(),
    )


def _locate(name: str) -> str:
    for folder in map(storage.absolute, (name, os.path.join("maxtext_output", name))):
        if any(storage.pieces(f"{folder}/{file}") for file in (journal.FILE, trackers.METRICS)):
            return folder
    raise UserError(
        f"{name} is not a run's folder, as it has no {trackers.METRICS}; give "
        "base_output_directory/run_name"
    )


def _read(name: str, folder: str) -> RunHistory:
    found = series.read(f"{folder}/{trackers.METRICS}", [*_CHARTS, _TOKENS])
    if _MFU in found:
        found[_MFU] = Series(found[_MFU].steps, 100 * found[_MFU].values)
    return RunHistory(name, folder, journal.read(folder), found)


def _differences(runs: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Returns each run's value, as JSON, of the config keys in which the runs differ."""
    configs = [run.facts.get("config", {}) for run in runs]
    keys = sorted(set().union(*configs) - {"run_name"})
    table = {key: [json.dumps(c.get(key), ensure_ascii=False) for c in configs] for key in keys}
    return {key: values for key, values in table.items() if len(set(values)) > 1}
