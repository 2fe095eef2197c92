"""Sorts the losses of some runs into groups that can be compared."""

import collections
import dataclasses
import fnmatch
from collections.abc import Iterator, Sequence

import numpy as np

from maxtext.reporting import losses
from maxtext.reporting.pages import series, settings
from maxtext.reporting.pages.history import RunHistory, Stretch
from maxtext.reporting.pages.series import Series

_UNDECLARED = {losses.TRAINING: "Training loss", losses.EVALUATION: "Evaluation loss"}
_TOKENIZER_KEYS = "tokenizer_type", "tokenizer_path", "vocab_size"


@dataclasses.dataclass(frozen=True)
class _Kind:
    """All that decides whether two losses measure the same thing."""

    name: str
    keys: dict[str, str]  # The values of the keys that the loss names.
    tokenizer_keys: dict[str, str]
    vocabulary: str  # A journal of version 1 has none.
    only_in: str  # For a loss that no objective declares, its run's name: it is never shared.
    rank: int  # Its place among its objective's losses. It only orders the charts.

    def is_like(self, other: "_Kind") -> bool:
        same_loss = (self.name, self.keys, self.only_in) == (other.name, other.keys, other.only_in)
        return same_loss and self.has_tokens_of(other)

    def has_tokens_of(self, other: "_Kind") -> bool:
        if self.vocabulary and other.vocabulary:
            return self.vocabulary == other.vocabulary
        return self.tokenizer_keys == other.tokenizer_keys


@dataclasses.dataclass
class LikeLosses:
    """The losses that share a chart and a column.

    Attributes:
      kind: what they measure.
      lines: the values of each run that has this loss, by the run's index.
      latest: the last value, for each run that has not gone on to another loss.
      data: the digests of the data that they were measured on, where those are known.
      detail: what tells this group from others of its name, and whether its data differ.
    """

    kind: _Kind
    lines: dict[int, Series] = dataclasses.field(default_factory=dict)
    latest: dict[int, float] = dataclasses.field(default_factory=dict)
    data: set[str] = dataclasses.field(default_factory=set)
    detail: str = ""

    @property
    def name(self) -> str:
        """The title of the chart."""
        return self.kind.name


def grouped(runs: Sequence[RunHistory]) -> list[LikeLosses]:
    """Returns the groups of like losses, those that the most runs share first.

    A run whose loss changed at a resume has some steps in one group, and the rest in another.
    """
    groups: list[LikeLosses] = []
    for index, run in enumerate(runs):
        for stretch in run.stretches:
            for kind, metric, line in _measured(run, stretch):
                group = next((group for group in groups if group.kind.is_like(kind)), None)
                if group is None:
                    groups.append(group := LikeLosses(kind))
                earlier = [group.lines[index]] if index in group.lines else []
                group.lines[index] = series.joined([*earlier, line])
                if line.steps[-1] == run.series[metric].steps[-1]:
                    group.latest[index] = float(line.values[-1])
                split = "eval" if metric.startswith("eval/") else "train"
                if digest := stretch.start.facts.get("data", {}).get(split):
                    group.data.add(str(digest))
    by_name = collections.defaultdict(list)
    for group in groups:
        by_name[group.name].append(group.kind)
    for group in groups:
        notes = _distinctions(group.kind, by_name[group.name])
        group.detail = ", ".join(notes + (["on different data"] if len(group.data) > 1 else []))
    return sorted(groups, key=lambda group: (-len(group.lines), group.kind.rank))


def _measured(run: RunHistory, stretch: Stretch) -> Iterator[tuple[_Kind, str, Series]]:
    """Yields the kind, metric and values of each loss in a stretch, be it declared or not."""
    facts, keys = stretch.start.facts, settings.keys(stretch.start)
    tokenizer_keys = {key: keys.get(key, settings.ABSENT) for key in _TOKENIZER_KEYS}
    vocabulary = facts.get("vocabulary", "")
    declared = losses.declared(facts)
    lines = {
        metric: line
        for metric in {*_UNDECLARED, *(loss.metric for loss in declared)} & run.series.keys()
        if (line := series.between(run.series[metric], stretch.first, stretch.stop))
    }
    shown = []
    for rank, loss in enumerate(declared):
        if loss.metric in lines:
            own = {key: keys[key] for pattern in loss.keys for key in fnmatch.filter(keys, pattern)}
            shown.append(line := lines[loss.metric])
            yield _Kind(loss.name, own, tokenizer_keys, vocabulary, "", rank), loss.metric, line
    for metric, name in _UNDECLARED.items():
        if metric in lines and not any(_are_equal(lines[metric], line) for line in shown):
            kind = _Kind(name, {}, tokenizer_keys, vocabulary, run.name, len(declared))
            yield kind, metric, lines[metric]


def _are_equal(first: Series, second: Series) -> bool:
    """Returns whether two series have the same steps and values, apart from their signs.

    Signs are ignored because RL reports minus its held-out reward as the evaluation loss.
    """
    is_aligned = np.array_equal(first.steps, second.steps)
    return is_aligned and np.allclose(abs(first.values), abs(second.values))


def _distinctions(kind: _Kind, namesakes: Sequence[_Kind]) -> list[str]:
    """Returns the phrases that tell a kind of loss from the others of its name."""
    others = [other for other in namesakes if other is not kind]
    notes = [f"of {kind.only_in}"] if kind.only_in and others else []
    notes += [
        f"{key}={kind.keys.get(key, settings.ABSENT)}"
        for key in sorted(set().union(*(namesake.keys for namesake in namesakes)))
        if any(other.keys.get(key) != kind.keys.get(key) for other in others)
    ]
    if unlike := [other for other in others if not kind.has_tokens_of(other)]:
        notes += [
            f"{key}={value}"
            for key, value in kind.tokenizer_keys.items()
            if any(other.tokenizer_keys[key] != value for other in unlike)
        ] or [f"vocabulary {kind.vocabulary}"]
    return notes
