"""Statistics of fine-tuning data for the log: its layouts, its sizes, and what was left out."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from maxtext.data.datasets import examples
from maxtext.data.datasets.example_index import LAYOUTS


@dataclasses.dataclass(frozen=True)
class ExampleSummary:
    """The sizes of one epoch of examples.

    A cache without an index, as earlier releases made them, knows no layouts, and nothing of the
    length of what it cut or skipped.

    Attributes:
      layouts: how many records have each layout, such as "ShareGPT"; the commonest first.
      examples, tokens: those that are in the rows.
      trained_tokens: the tokens that have weight.
      cut: the examples that lost their end.
      too_long: those that were skipped for their length, without use_truncation.
      untrained: those that were skipped as they had nothing to learn, at least after the cut.
      cut_tokens: the tokens that the `cut` examples lost.
      lost_tokens: those, and all of the examples that only their length kept out.
      longest: the tokens of the longest example, before any cut.
      rows: that the examples are packed into.
    """

    layouts: dict[str, int]
    examples: int
    tokens: int
    trained_tokens: int
    cut: int
    too_long: int
    untrained: int
    cut_tokens: int
    lost_tokens: int
    longest: int
    rows: int

    def counts(self) -> dict[str, int]:
        """Returns the counts that are not 0, by their labels in the log."""
        counts = {
            examples.CUT_TOKENS: self.cut_tokens,
            examples.TRAINED_TOKENS: self.trained_tokens,
            examples.CUT: self.cut,
            examples.TOO_LONG: self.too_long,
            examples.UNTRAINED: self.untrained,
        }
        return {label: count for label, count in counts.items() if count}


def of_entries(entries: np.ndarray, length: int, truncate: bool, rows: int) -> ExampleSummary:
    """Returns the summary of an index's entries, ENTRY [records], for rows of `length`."""
    full, kept = (entries[name].astype(np.int64) for name in ("length", "kept_length"))
    is_kept, has_targets = kept > 0, entries["targets"] > 0
    too_long = 0 if truncate else int(np.count_nonzero(full > length))
    by_layout = zip(LAYOUTS, np.bincount(entries["layout"]).tolist(), strict=False)
    return ExampleSummary(
        layouts=dict((+collections.Counter(dict(by_layout))).most_common()),
        examples=int(is_kept.sum()),
        tokens=int(kept.sum()),
        trained_tokens=int(entries["kept_targets"].sum(dtype=np.int64)),
        cut=int(np.count_nonzero(is_kept & (kept < full))),
        too_long=too_long,
        untrained=int(np.count_nonzero(~is_kept)) - too_long,
        cut_tokens=int((full - kept)[is_kept].sum()),
        lost_tokens=int((full - kept)[has_targets].sum()),
        longest=int(full[has_targets].max(initial=0)),
        rows=rows,
    )


def of_counts(counts: Mapping[str, int], lengths: Sequence[int], rows: int) -> ExampleSummary:
    """Returns the summary of a cache without an index, from its counts and its lengths."""
    counts = collections.Counter(counts)
    return ExampleSummary(
        layouts={},
        examples=len(lengths),
        tokens=sum(lengths),
        trained_tokens=counts[examples.TRAINED_TOKENS],
        cut=counts[examples.CUT],
        too_long=counts[examples.TOO_LONG],
        untrained=counts[examples.UNTRAINED],
        cut_tokens=counts[examples.CUT_TOKENS],
        lost_tokens=counts[examples.CUT_TOKENS],
        longest=max(lengths, default=0),
        rows=rows,
    )


def total(parts: Sequence[ExampleSummary]) -> ExampleSummary:
    """Returns the summary of several sources together."""
    names = [field.name for field in dataclasses.fields(ExampleSummary) if field.name != "layouts"]
    sums = {name: sum(getattr(part, name) for part in parts) for name in names}
    sums["longest"] = max(part.longest for part in parts)
    layouts = sum((collections.Counter(part.layouts) for part in parts), collections.Counter[str]())
    return ExampleSummary(dict(layouts.most_common()), **sums)
