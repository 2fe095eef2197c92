"""Reads plain text files."""

import itertools

from maxtext.data.readers.stream import Records, Stream

# A longer file becomes several documents, cut at line ends, so that none fills the memory.
DOCUMENT_SIZE = 2**18


def read(stream: Stream, split: str) -> Records:
    """Yields the documents of a text. `split` says what one is: "file", "paragraph" or "line"."""
    for line, text in _pieces(stream) if split == "file" else _paragraphs(stream, split):
        stream.check_text(line, text, spans_lines=True)
        yield line, text.strip("\n")


def _pieces(stream: Stream) -> Records:
    text, line = stream.text(), 1
    while piece := text.read(DOCUMENT_SIZE) + text.readline(DOCUMENT_SIZE):
        if line == 1 or not piece.isspace():
            yield line, piece
        line += piece.count("\n")


def _paragraphs(stream: Stream, split: str) -> Records:
    numbered = enumerate(stream.lines(), 1)
    for is_blank, run in itertools.groupby(numbered, lambda pair: pair[1].isspace()):
        if is_blank:
            continue
        held: list[str] = []
        first = size = 0
        for number, line in run:
            if held and (split == "line" or size >= DOCUMENT_SIZE):
                yield first, "".join(held)
                held, size = [], 0
            first = first if held else number
            held.append(line)
            size += len(line)
        yield first, "".join(held)
