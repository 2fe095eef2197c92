"""The HTML report of one run, or of several side by side."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.reporting import completions, expert_load, journal, losses, trackers
from maxtext.reporting.pages import history, like_losses, load_map, render, series, settings
from maxtext.reporting.pages.history import RunHistory
from maxtext.reporting.pages.series import Series

MAX_RUNS = 32
_POINTS, _POINTS_OF_ALL_RUNS, _MARKS = 600, 6000, 200
_SAMPLES = 8  # Steps whose completions are shown, of all runs together.
_SPEED, _WEIGHT = "perf/per_device_tokens_per_sec", "learning/total_weights"
_MFU, _TFLOPS = "perf/mfu", "perf/per_device_tflops_per_sec"
_BALANCE = "learning/moe_lb_loss"
_OTHER_CHARTS = {  # They follow the losses.
    "learning/reward_accuracy": "Reward accuracy",
    "eval/avg_dpo_reward_accuracy": "Held-out reward accuracy",
    "learning/reward_margin": "Reward margin",
    "eval/avg_dpo_reward_margin": "Held-out reward margin",
    completions.LENGTH: "Completion length, in tokens",
    completions.KL: "KL from the reference model",
    "rewards/frac_zero_std": "Share of groups with equal rewards",
    "learning/current_learning_rate": "Learning rate",
    "learning/raw_grad_norm": "Gradient norm, before clipping",
    _BALANCE: "Balance loss",
    expert_load.BUSIEST: "Busiest expert, times the mean load",
    expert_load.IDLEST: "Idlest expert, times the mean load",
    expert_load.DROPPED: "Choices dropped by capacity_factor, %",
    _SPEED: "Tokens/s per device",
    _MFU: "MFU, %",
    _TFLOPS: "TFLOP/s per device",
}


class _Chart(NamedTuple):
    """One chart, with a line for each run that has its metric, by the run's index."""

    title: str
    lines: Mapping[int, Series]
    detail: str = ""
    from_zero: bool = True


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
    groups = like_losses.grouped(runs)
    charts = [_Chart(group.name, group.lines, group.detail, from_zero=False) for group in groups]
    charts += _other_charts(runs)
    render.write(
        path,
        "report.html",
        runs=runs,
        figures=[_figures(run) for run in runs],
        losses=[group for group in groups if group.latest],
        charts=charts,
        drawn=_drawn(runs, charts),
        max_marks=_MARKS,
        load_maps={i: own for i, run in enumerate(runs) if (own := load_map.of_run(run.folder))},
        samples={i: x for i, run in enumerate(runs) if (x := _samples(run, len(runs)))},
        load_legend=load_map.LEGEND,
        differences=settings.differences([run.kept_starts for run in runs]),
        keys_of=settings.keys,
        changes_between=settings.changes,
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
    run = history.read(name, folder, [*_OTHER_CHARTS, _WEIGHT])
    for metric in _BALANCE, expert_load.DROPPED:  # Runs that have neither still log them, as 0.
        if metric in run.series and not run.series[metric].values.any():
            del run.series[metric]
    for metric in _MFU, expert_load.DROPPED:
        if shares := run.series.get(metric):
            run.series[metric] = Series(shares.steps, 100 * shares.values)
    return run


def _samples(run: RunHistory, runs: int) -> list[completions.Sample]:
    """Returns some of a run's sample completions, evenly spread, from the newest to the first."""
    found = completions.read(run.folder)
    count = min(len(found), max(2, _SAMPLES // runs))
    return [found[round(at)] for at in np.linspace(len(found) - 1, 0, count)]


def _other_charts(runs: Sequence[RunHistory]) -> list[_Chart]:
    """Returns the charts that are not of losses. TFLOP/s is among them if a run has no MFU."""
    all_have_mfu = all(_MFU in run.series for run in runs if run.steps)
    charts = []
    for metric, title in _OTHER_CHARTS.items():
        lines = {i: run.series[metric] for i, run in enumerate(runs) if metric in run.series}
        if lines and not (metric == _TFLOPS and all_have_mfu):
            charts.append(_Chart(title, lines, from_zero="margin" not in metric))
    return charts


def _figures(run: RunHistory) -> dict[str, Any]:
    """Returns a run's median speed and MFU, its goodput, and how much it trained on, if known."""
    typical = {"speed": _SPEED, "mfu": _MFU}
    found: dict[str, Any] = {
        key: np.median(run.series[metric].values)
        for key, metric in typical.items()
        if metric in run.series
    }
    if total := sum(run.spent.values()):
        found["goodput"] = run.spent["steps"] / total
    units = {loss.per for start in run.kept_starts for loss in losses.declared(start.facts)[:1]}
    if _WEIGHT in run.series and len(units) == 1:
        found |= {"weight": run.series[_WEIGHT].values.sum(), "unit": f"{units.pop()}s"}
    return found


def _drawn(runs: Sequence[RunHistory], charts: Sequence[_Chart]) -> dict[str, Any]:
    """Returns the data that the page's script draws."""
    points = min(_POINTS, _POINTS_OF_ALL_RUNS // len(runs))
    return {
        "runs": [
            {
                "name": run.name,
                "checkpoints": _spread(run.checkpoints),
                "missing": _spread(run.missing_checkpoints),
                "restarts": _spread([start.first_step for start in run.starts[1:]]),
            }
            for run in runs
        ],
        "charts": [
            {
                "fromZero": chart.from_zero,
                "lines": [{"run": i} | series.thinned(x, points) for i, x in chart.lines.items()],
            }
            for chart in charts
        ],
    }


def _spread(steps: list[int]) -> list[int]:
    """Returns as many of the steps as a chart can mark, evenly spread, and always the last."""
    stride = max(1, -(-len(steps) // _MARKS))
    return steps[(len(steps) - 1) % stride :: stride]
