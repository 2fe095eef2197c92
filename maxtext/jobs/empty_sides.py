"""Refuses an eval_fraction that leaves nothing to train on, or nothing to evaluate on."""

import logging
from collections.abc import Sequence
from typing import TypeVar

from maxtext.configs import data_keys
from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config
from maxtext.data.datasets.items import Items
from maxtext.data.datasets.packing import PackedExamples
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.readers import documents
from maxtext.data.readers.stream import open_stream
from maxtext.data.sources import Source
from maxtext.errors import UserError
from maxtext.jobs.builders import data

Rows = TypeVar("Rows", TokenStream, PackedExamples, Items)
log = logging.getLogger(__name__)


def without_empty(
    c: Config, split: Split, opened: Sequence[tuple[Source, Rows]]
) -> list[tuple[Source, Rows]]:
    """Returns the sources that have rows on the split's side.

    Raises UserError if any source has nothing left to train on, or none has anything held out.
    """
    if not c.eval_fraction:
        return list(opened)
    totals = [rows.cache.documents for _, rows in opened]
    held_out = [r.items if split == "eval" else r.cache.documents - r.items for _, r in opened]
    for (source, _), held, total in zip(opened, held_out, totals, strict=True):
        if held == total:
            raise refusal(c, [source], total, holds_all=True)
    if not any(held_out):
        raise refusal(c, [source for source, _ in opened], sum(totals), holds_all=False)
    for source in (source for source, rows in opened if not rows.items):
        log.warning(f"eval_fraction={c.eval_fraction:g} holds out nothing of {source.name}")
    return [(source, rows) for source, rows in opened if rows.items]


def refusal(c: Config, sources: Sequence[Source], total: int, holds_all: bool) -> UserError:
    """Returns the error for a fraction that holds out all of `total` items, or none of them."""
    item = data_keys.item_name(c)
    names = ";".join(source.name for source in sources)
    share, lack, change = ("all", "train", "Lower") if holds_all else ("none", "evaluate", "Raise")
    advice = f"{change} it, change data_shuffle_seed, or give more data; duplicates count as one"
    if _is_whole_files(c, sources[0]):
        advice = "Plain text is read in very large pieces; set text_documents=paragraph or line"
    return UserError(
        f"eval_fraction={c.eval_fraction:g} holds out {share} of the {total:,} "
        f"{item}{'s' * (total != 1)} of {names}, which leaves nothing to {lack} on. {advice}"
    )


def _is_whole_files(c: Config, source: Source) -> bool:
    reading = data.reading(c, "train", has_tokenizer=True) if data_keys.has_documents(c) else None
    if not reading or reading.text_documents != "file":
        return False
    with open_stream(source.files[0]) as stream:
        return documents.find_format(stream, reading) == "plain"
