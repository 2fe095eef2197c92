"""The text of `maxtext inspect`, for each kind of data set."""

import functools

import numpy as np
from rich.text import Text

from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.datasets.examples import FIELDS
from maxtext.data.datasets.packing import PackedExamples
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.data.trees import Forest

_BAR_WIDTH = 40
_SAMPLE_CHAINS, _SAMPLE_TOKENS = 8, 96


@functools.singledispatch
def describe(rows: object, batch_size: int, tokenizer: Tokenizer | None) -> list[str | Text]:
    """Returns the sections to print about a data set. Each kind registers its own."""
    raise TypeError(f"there is no description of a {type(rows).__name__}")


@describe.register
def _documents(rows: TokenStream, batch_size: int, tokenizer: Tokenizer | None) -> list[str | Text]:
    lengths = _histogram(rows.cache, "a document", values_per_token=1)
    return [_summary(rows, batch_size), lengths, _sample_row(rows, tokenizer)]


@describe.register
def _examples(
    rows: PackedExamples, batch_size: int, tokenizer: Tokenizer | None
) -> list[str | Text]:
    lengths = _histogram(rows.cache, "an example", values_per_token=FIELDS)
    return [_examples_summary(rows, batch_size), lengths, _sample_trees(rows, tokenizer)]


def _summary(stream: TokenStream, batch_size: int) -> str:
    cache, rows, length = stream.cache, stream.rows_per_epoch, stream.layout.length
    facts = {
        "documents": f"{cache.documents:,}",
        "tokens": f"{cache.tokens:,}",
        "rows": f"{rows:,} of {length} tokens, {stream.targets / (rows * length):.1%} full",
        "steps an epoch": f"{-(-rows // batch_size):,} at {batch_size} rows a step",
        "skipped": f"{cache.skipped:,} empty documents",
        "cut": f"{stream.tokens_cut:,} tokens",
    }
    return "".join(f"  {name:16}{value}\n" for name, value in facts.items())


def _histogram(cache: TokenCache, item: str, values_per_token: int) -> str:
    counts = np.zeros(33, np.int64)  # By the number of bits in a length.
    for lengths in cache.all_lengths(2**20):
        counts += np.bincount(np.frexp(lengths // values_per_token)[1], minlength=len(counts))
    used, lines = np.flatnonzero(counts), [f"  tokens in {item}"]
    for bits in range(used[0], used[-1] + 1):
        bar = "#" * int(np.ceil(_BAR_WIDTH * counts[bits] / counts.max()))
        lines.append(f"  {2 ** (bits - 1):>9,} - {2**bits - 1:<9,} {counts[bits]:>11,} {bar}")
    return "\n".join(lines) + "\n"


def _shown(tokenizer: Tokenizer | None, ids: np.ndarray) -> str:
    text = tokenizer.show(ids.tolist()) if tokenizer else " ".join(map(str, ids))
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _sample_row(stream: TokenStream, tokenizer: Tokenizer | None) -> Text:
    """Returns the first row. It has brackets as well as colour, which survive in a file."""
    shown = functools.partial(_shown, tokenizer)
    chains = stream.row(0)
    text = Text("  the first row, a line for each document; [[these tokens]] are trained on\n")
    for chain in chains[:_SAMPLE_CHAINS]:
        text.append(f"  {len(chain) - 1:>7,}  ").append(shown(chain[:1]), "dim")
        more = " ..." if len(chain) > _SAMPLE_TOKENS else ""
        text.append(f"[[{shown(chain[1:_SAMPLE_TOKENS])}{more}]]", "green").append("\n")
    if len(chains) > _SAMPLE_CHAINS:
        text.append(f"  and {len(chains) - _SAMPLE_CHAINS} more documents\n")
    if padding := stream.layout.length - sum(len(chain) - 1 for chain in chains):
        text.append(f"  {padding:>7,}  padding\n", "dim")
    return text


def _examples_summary(rows: PackedExamples, batch_size: int) -> str:
    steps = f"{-(-rows.rows_per_epoch // batch_size):,} steps an epoch, at {batch_size} rows a step"
    counts = [f"{count:,} {what}" for what, count in rows.counts.items()]
    return "".join(f"  {line}\n" for line in [rows.describe(), steps, *counts])


def _sample_trees(rows: PackedExamples, tokenizer: Tokenizer | None) -> Text:
    forests = rows.row(0)
    text = Text(
        "  the first row, with the positions of each stretch; [[these tokens]] are trained on\n"
    )
    for item in forests[:_SAMPLE_CHAINS]:
        _draw(item, tokenizer, text)
    if len(forests) > _SAMPLE_CHAINS:
        text.append(f"  and {len(forests) - _SAMPLE_CHAINS} more examples\n")
    return text


def _draw(item: Forest, tokenizer: Tokenizer | None, text: Text) -> None:
    """Appends a forest to `text`, with a line for each stretch between two forks."""
    parents, depths, size = item.parents, item.depths, len(item.tokens)
    children = np.bincount(parents + 1, minlength=size + 1)[1:]
    starts = np.flatnonzero((parents < 0) | (children[parents] > 1)).tolist()
    margins = {-1: ""}  # By the last token of a stretch: what stands left of its children.
    for start, stop in zip(starts, [*starts[1:], size], strict=True):
        parent, margin = int(parents[start]), margins[int(parents[start])]
        is_last = parent < 0 or item.mask[start] == item.mask[parent]
        stem, below = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        if parent < 0:
            stem = below = ""
        margins[stop - 1] = margin + below
        text.append(f"  {margin}{stem}{depths[start]}-{depths[stop - 1]}  ")
        trained = item.weights[start:stop] > 0
        for run in np.split(np.arange(start, stop), np.flatnonzero(np.diff(trained)) + 1):
            ids, half = item.tokens[run], _SAMPLE_TOKENS // 2
            parts = [ids[:half], ids[-half:]] if len(ids) > _SAMPLE_TOKENS else [ids]
            shown = " ... ".join(_shown(tokenizer, part) for part in parts)
            text.append(*((f"[[{shown}]]", "green") if item.weights[run[0]] else (shown, "dim")))
        text.append("\n")
