"""Reads a run's metrics as series, and downsamples them for charts."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from maxtext.io import storage

_BYTES_AT_A_TIME = 2**24


class Series(NamedTuple):
    """The values of one metric and their steps. Both are [points]."""

    steps: np.ndarray
    values: np.ndarray


def read(path: str, names: Sequence[str]) -> dict[str, Series]:
    """Returns the named metrics of a metrics file, without those that have no finite value.

    `names[0]` must be a metric that every training step has. Where a restart made steps again, only
    their latest records are kept.
    """
    schema = pa.schema([(name, pa.float64()) for name in ("step", *names)])
    tables = [schema.empty_table()]
    for file in storage.pieces(path):
        with file.open() as content:
            tables += [_parse(lines, schema) for lines in _whole_lines(content)]
    table, found = pa.concat_tables(tables), {}
    steps = table["step"].to_numpy()
    made = np.where(np.isfinite(table[names[0]].to_numpy()), steps, np.inf)
    least_later_step = np.fmin.accumulate(np.append(made, np.inf)[::-1])[::-1][1:]
    for name in names:
        values = table[name].to_numpy()
        if (kept := (steps < least_later_step) & np.isfinite(values)).any():
            found[name] = Series(steps[kept], values[kept])
    return found


def _whole_lines(content: IO[bytes]) -> Iterator[bytes]:
    while lines := content.read(_BYTES_AT_A_TIME):
        yield lines + content.readline(_BYTES_AT_A_TIME)


def _parse(lines: bytes, schema: pa.Schema) -> pa.Table:
    options = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    with contextlib.suppress(pa.ArrowInvalid):
        return pa.json.read_json(pa.BufferReader(lines), parse_options=options)
    records = []  # A line is cut short: by a crash, or as it is being written.
    for line in lines.splitlines():
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            record = json.loads(line)
            records.append({name: float(record.get(name, "nan")) for name in schema.names})
    return pa.Table.from_pylist(records, schema)


def between(series: Series, first: float, stop: float) -> Series | None:
    """Returns the part of a series from step `first` up to `stop`, or None if that is empty."""
    inside = (series.steps >= first) & (series.steps < stop)
    return Series(series.steps[inside], series.values[inside]) if inside.any() else None


def joined(parts: Sequence[Series]) -> Series:
    """Returns the series end to end."""
    steps, values = zip(*parts, strict=True)
    return Series(np.concatenate(steps), np.concatenate(values))


def thinned(series: Series, points: int) -> dict[str, list[float]]:
    """Returns a series as lists for a chart, downsampled to at most `points`.

    "x" and "y" are steps and values. If it is downsampled, each point stands for the steps "from"
    and "to": "y" is their mean, "low" and "high" their extremes, and "x" the step of the peak.
    """
    if len(series.steps) <= points:
        return {"x": series.steps.astype(int).tolist(), "y": _rounded(series.values)}
    steps, values = (np.array_split(array, points) for array in series)
    return {
        "x": [int(s[v.argmax()]) for s, v in zip(steps, values, strict=True)],
        "from": [int(s[0]) for s in steps],
        "to": [int(s[-1]) for s in steps],
        "y": _rounded([v.mean() for v in values]),
        "low": _rounded([v.min() for v in values]),
        "high": _rounded([v.max() for v in values]),
    }


def _rounded(values: Sequence[float] | np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
