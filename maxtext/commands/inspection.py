"""The text of `maxtext inspect`, for each kind of data set."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np
from rich.text import Text

from maxtext.data.datasets.items import Items
from maxtext.data.datasets.packing import PackedExamples
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.data.trees import Forest, TokenPath

_BAR_WIDTH = 40
_SAMPLE_CHAINS, _SAMPLE_TOKENS, _SAMPLE_STRETCHES = 8, 96, 40
_SAMPLE_ITEMS, _ITEMS_MEASURED = 3, 10_000  # Of pairs or prompts.
_CONTEXT_TOKENS = 4  # A token's text can depend on so many before it.
_BOUNDARY = "·"
_LEGEND = f"[[these tokens]] are trained on, and {_BOUNDARY} lies between two tokens\n"


@functools.singledispatch
def describe(rows: object, batch_size: int, tokenizer: Tokenizer | None) -> list[str | Text]:
    """Returns the sections to print about a data set. Each kind registers its own."""
    raise TypeError(f"there is no description of a {type(rows).__name__}")


@describe.register
def _documents(rows: TokenStream, batch_size: int, tokenizer: Tokenizer | None) -> list[str | Text]:
    lengths = _histogram(rows.all_lengths(), "a document")
    return [_summary(rows, batch_size), lengths, _sample_row(rows, tokenizer)]


@describe.register
def _examples(
    rows: PackedExamples, batch_size: int, tokenizer: Tokenizer | None
) -> list[str | Text]:
    lengths = _histogram(rows.all_lengths(), "an example")
    return [_examples_summary(rows, batch_size), lengths, _sample_trees(rows, tokenizer)]


@describe.register
def _items(rows: Items, batch_size: int, tokenizer: Tokenizer | None) -> list[str | Text]:
    steps = f"{-(-rows.items // batch_size):,} steps an epoch, at {batch_size} a step"
    measured = rows.members[:_ITEMS_MEASURED].tolist()
    lengths = np.array([len(rows.item(number).tree.tokens) for number in measured])
    of_some = f", of the first {len(measured):,}" * (len(measured) < rows.items)
    text = Text(f"  the first {rows.name}s, with the positions of each stretch; {_LEGEND}")
    for index in range(min(rows.items, _SAMPLE_ITEMS)):
        _draw(rows.row(index)[0].tree, tokenizer, text)
    return [
        f"  {rows.describe()}\n  {steps}\n",
        _histogram([lengths], f"a {rows.name}{of_some}"),
        text,
    ]


def _summary(stream: TokenStream, batch_size: int) -> str:
    rows, length = stream.rows_per_epoch, stream.layout.length
    facts = {
        "documents": f"{stream.items:,}",
        "tokens": f"{stream.tokens:,}",
        "rows": f"{rows:,} of {length} tokens, {stream.targets / (rows * length):.1%} full",
        "steps an epoch": f"{-(-rows // batch_size):,} at {batch_size} rows a step",
        "skipped": f"{stream.skipped:,} empty documents",
        "cut": f"{stream.tokens_cut:,} tokens",
    }
    return "".join(f"  {name:16}{value}\n" for name, value in facts.items())


def _histogram(all_lengths: Iterable[np.ndarray], item: str) -> str:
    counts = np.zeros(33, np.int64)  # By the number of bits in a length.
    for lengths in all_lengths:
        counts += np.bincount(np.frexp(lengths)[1], minlength=len(counts))
    used, lines = np.flatnonzero(counts), [f"  tokens in {item}"]
    for bits in range(used[0], used[-1] + 1):
        bar = "#" * int(np.ceil(_BAR_WIDTH * counts[bits] / counts.max()))
        lines.append(f"  {2 ** (bits - 1):>9,} - {2**bits - 1:<9,} {counts[bits]:>11,} {bar}")
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _as_text(tokenizer: Tokenizer | None, ids: list[int], before: list[int]) -> str:
    """Returns the ids' text. Decoded alone, without those `before`, they could lose a space."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    context, text = tokenizer.show(before), tokenizer.show([*before, *ids])
    return _printable(text[len(context) :] if text.startswith(context) else tokenizer.show(ids))


def _as_tokens(tokenizer: Tokenizer, ids: list[int], before: list[int]) -> str:
    """Returns each token's own text, so that a marker spelled in pieces or a stray space shows."""
    pieces = (_printable(tokenizer.piece(token)).replace(_BOUNDARY, r"\xb7") for token in ids)
    return _BOUNDARY.join(pieces)


def _append_lines(
    text: Text,
    tokenizer: Tokenizer | None,
    margins: tuple[str, str],
    path: TokenPath,
    before: list[int],
) -> None:
    """Appends a path as a line of text, and below it as a line of tokens, each after its margin.

    What is trained on has brackets as well as colour, as those survive in a file.
    """
    ids, half = [*before, *path.tokens.tolist()], _SAMPLE_TOKENS // 2
    changes = np.flatnonzero(np.diff(path.weights)) + 1
    runs = list(itertools.pairwise([0, *changes.tolist(), len(path.tokens)]))
    spellings = [functools.partial(_as_text, tokenizer)]
    if tokenizer:
        spellings.append(functools.partial(_as_tokens, tokenizer))
    for margin, spell in zip(margins, spellings, strict=False):
        text.append(margin)
        for start, stop in runs[:_SAMPLE_STRETCHES]:
            weight, start, stop = path.weights[start], start + len(before), stop + len(before)
            is_long = stop - start > _SAMPLE_TOKENS
            parts = [(start, start + half), (stop - half, stop)] if is_long else [(start, stop)]
            shown = " ... ".join(
                spell(ids[low:high], ids[max(0, low - _CONTEXT_TOKENS) : low])
                for low, high in parts
            )
            factor = "" if weight in (0, 1) else f"x{weight:.3g}"
            text.append(*((f"[[{shown}]]{factor}", "green") if weight else (shown, "dim")))
        text.append(" ...\n" if len(runs) > _SAMPLE_STRETCHES else "\n")


def _sample_row(stream: TokenStream, tokenizer: Tokenizer | None) -> Text:
    chains = stream.row(0)
    text = Text(f"  the first row, by document; {_LEGEND}")
    for chain in chains[:_SAMPLE_CHAINS]:
        path = TokenPath(chain, np.minimum(1, np.arange(len(chain))))
        _append_lines(text, tokenizer, (f"  {len(chain) - 1:>7,}  ", " " * 11), path, [])
    if len(chains) > _SAMPLE_CHAINS:
        text.append(f"  and {len(chains) - _SAMPLE_CHAINS} more documents\n")
    if padding := stream.layout.length - sum(len(chain) - 1 for chain in chains):
        text.append(f"  {padding:>7,}  padding\n", "dim")
    return text


def _examples_summary(rows: PackedExamples, batch_size: int) -> str:
    steps = f"{-(-rows.rows_per_epoch // batch_size):,} steps an epoch, at {batch_size} rows a step"
    counts = [f"{count:,} {what}" for what, count in rows.counts.items()]
    layouts = [f"{count:,} read as {name}" for name, count in rows.summary.layouts.items()]
    return "".join(f"  {line}\n" for line in [rows.describe(), steps, *layouts, *counts])


def _sample_trees(rows: PackedExamples, tokenizer: Tokenizer | None) -> Text:
    forests = rows.row(0)
    text = Text(f"  the first row, with the positions of each stretch; {_LEGEND}")
    for item in forests[:_SAMPLE_CHAINS]:
        _draw(item, tokenizer, text)
    if len(forests) > _SAMPLE_CHAINS:
        text.append(f"  and {len(forests) - _SAMPLE_CHAINS} more examples\n")
    return text


def _draw(item: Forest, tokenizer: Tokenizer | None, text: Text) -> None:
    """Appends a forest to `text`, with two lines for each stretch between two forks."""
    parents, depths, size = item.parents, item.depths, len(item.tokens)
    children = np.bincount(parents + 1, minlength=size + 1)[1:]
    starts = np.flatnonzero((parents < 0) | (children[parents] > 1)).tolist()
    margins = {-1: ""}  # By the last token of a stretch: what stands left of its children.
    for start, stop in list(itertools.pairwise([*starts, size]))[:_SAMPLE_STRETCHES]:
        parent, margin = int(parents[start]), margins[int(parents[start])]
        is_last = parent < 0 or item.mask[start] == item.mask[parent]
        stem, below = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        if parent < 0:
            stem = below = ""
        margins[stop - 1] = margin + below
        positions = f"{depths[start]}-{depths[stop - 1]}  "
        fork = "│" if children[stop - 1] else " "
        lefts = f"  {margin}{stem}{positions}", f"  {margin}{below}{fork:{len(positions)}}"
        path = TokenPath(item.tokens[start:stop], item.weights[start:stop])
        _append_lines(
            text, tokenizer, lefts, path, [] if parent < 0 else [int(item.tokens[parent])]
        )
    if len(starts) > _SAMPLE_STRETCHES:
        text.append(f"  and {len(starts) - _SAMPLE_STRETCHES:,} more stretches\n")
