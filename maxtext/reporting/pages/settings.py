"""The settings of a start, and how they differ between starts and between runs.

A setting is a config key, the devices, the training tokens or a library's version. Its value is
text, ready to show.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxtext.reporting.journal import Attempt

ABSENT = "not set"
_TOKENS = "digest of the training tokens"  # A file can change while its key stays the same.


class Change(NamedTuple):
    """A setting that has a new value from `step` on."""

    name: str
    step: int
    old: str
    new: str


def keys(start: Attempt) -> dict[str, str]:
    """Returns a start's config keys in alphabetical order, with maps as dotted keys, in JSON."""
    return dict(sorted(_flattened(start.facts.get("config", {})).items()))


def _flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value, ensure_ascii=False)
    return flat


def of_start(start: Attempt) -> dict[str, str]:
    """Returns a start's settings, without run_name; none if a later release wrote its journal."""
    if not start.facts:
        return {}
    found = {key: value for key, value in keys(start).items() if key != "run_name"}
    found["devices"] = "{count} x {kind}".format(**start.facts["devices"])
    if digest := start.facts.get("data", {}).get("train"):
        found[_TOKENS] = str(digest)
    return found | {f"{name} version": x for name, x in start.facts["versions"].items()}


def changes(before: Attempt, after: Attempt) -> list[Change]:
    """Returns the settings that differ between two starts of a run.

    A key that exists in only one of the two starts' releases does not count as a change. A new
    entry in a key whose value is a map does count.
    """
    if not (before.facts and after.facts):
        return []
    old, new = of_start(before), of_start(after)
    in_one_release = before.facts["config"].keys() ^ after.facts["config"].keys()
    if "data" in before.facts.keys() ^ after.facts.keys():
        in_one_release.add(_TOKENS)
    return [
        Change(name, after.first_step, old.get(name, ABSENT), new.get(name, ABSENT))
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name) and name not in in_one_release
    ]


def all_changes(starts: Sequence[Attempt]) -> list[Change]:
    """Returns the changes from each of these starts to the next."""
    return [change for pair in itertools.pairwise(starts) for change in changes(*pair)]


def differences(runs: Sequence[Sequence[Attempt]]) -> dict[str, dict[str, list[int]]]:
    """Returns each setting in which the runs differ: its values, and which runs have each.

    Each run is given as the starts that made its steps, and is named by its index. A value that
    changed at a resume is told in full, as in "0.01, then 0.02 from step 20".
    """
    histories = [_history(starts) for starts in runs]
    table = {}
    for name in sorted(set().union(*histories)):
        by_value: dict[str, list[int]] = {}
        for index, history in enumerate(histories):
            by_value.setdefault(history.get(name, ABSENT), []).append(index)
        if len(by_value) > 1:
            table[name] = by_value
    return table


def _history(starts: Sequence[Attempt]) -> dict[str, str]:
    history: dict[str, str] = {}
    for start in reversed(starts):  # The earliest value of each setting wins.
        history |= of_start(start)
    changed = set()
    for change in all_changes(starts):
        so_far = history[change.name] if change.name in changed else change.old
        history[change.name] = f"{so_far}, then {change.new} from step {change.step:,}"
        changed.add(change.name)
    return history
