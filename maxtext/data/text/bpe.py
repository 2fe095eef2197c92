"""Trains a byte-level BPE tokenizer on a sample of some text, with the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from maxtext.data.cache.index import content_hash
from maxtext.data.datasets.split import Side
from maxtext.data.readers import documents
from maxtext.data.readers.documents import Reading
from maxtext.data.readers.stream import open_stream
from maxtext.data.sources import Source
from maxtext.errors import UserError
from maxtext.io import storage

VERSION = 1  # Raise it if the same text would give another tokenizer.
BEGIN, END = "<|begin_of_text|>", "<|end_of_text|>"
LEAST_TOKENS = 256 + 2
MAX_CHARACTERS, MAX_FILES = 100_000_000, 1000  # Of the sample; the files, of each source.
# Training takes the square of a word's length, so it sees a longer one in pieces.
_LONG_WORD = re.compile(r"(?<!\S)\S{256,}|(?<!\s)\s{256,}")
_WORD_CHARACTERS = 256


def sample(
    sources: Sequence[Source], reading: Reading, max_documents: int, side: Side | None
) -> Iterator[str]:
    """Yields up to MAX_CHARACTERS of the text on one side: from each source by its weight.

    Within a source it takes the starts of files that are evenly spread, each as long as the others.
    """
    for source in sources:
        room = int(MAX_CHARACTERS * source.weight / sum(own.weight for own in sources))
        groups: list[Sequence[storage.File]] = [source.files]  # max_documents spans all files.
        if not max_documents:
            spread = source.files[:: -(-len(source.files) // MAX_FILES)]
            # Small files come first, and leave what they cannot fill to the others.
            groups = [[file] for file in sorted(spread, key=lambda file: file.size)]
        for done, files in enumerate(groups):
            left = share = room // (len(groups) - done)
            for text in _texts(files, reading, max_documents):
                if not side or side.holds(content_hash(text)):
                    yield text[:left]
                    left -= min(left, len(text))
                if not left:
                    break
            room -= share - left


def _texts(files: Sequence[storage.File], reading: Reading, max_documents: int) -> Iterator[str]:
    count = 0
    for file in files:
        with open_stream(file) as stream:
            for document in documents.read(stream, reading):
                if isinstance(document, np.ndarray):
                    raise UserError(
                        f"train_tokenizer needs text, and {file.path} holds token ids; remove "
                        "train_tokenizer, or name a column of text in train_data_columns"
                    )
                if document is not None:
                    yield document
                    if (count := count + 1) == max_documents:
                        return


def train(texts: Iterable[str], vocab_size: int) -> tuple[dict[str, bytes], int]:
    """Returns a tokenizer's files by name, and its size: `vocab_size`, if the text has enough.

    It splits text into words by GPT-2's pattern, which llama.cpp knows too, and has every byte. So
    it encodes any text without loss.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[BEGIN, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((piece for text in texts for piece in _pieces(text)), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN} $A", special_tokens=[(BEGIN, tokenizer.token_to_id(BEGIN))]
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BEGIN,
        "eos_token": END,
        "clean_up_tokenization_spaces": False,
    }
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}
    return {name: text.encode() for name, text in files.items()}, tokenizer.get_vocab_size()


def _pieces(text: str) -> Iterator[str]:
    """Yields the text, cut inside any very long word."""
    start = 0
    for word in _LONG_WORD.finditer(text):
        for cut in range(word.start() + _WORD_CHARACTERS, word.end(), _WORD_CHARACTERS):
            yield text[start:cut]
            start = cut
    yield text[start:]
