"""The tokenizer of train_tokenizer: it is trained once, and then comes from the cache."""

import functools
import hashlib
import json
import logging
from collections.abc import Sequence

from maxtext.configs.rules import trained_tokenizer as rules
from maxtext.configs.schema import Config
from maxtext.data.cache import about, tokenizer_cache
from maxtext.data.cache.recipe import Recipe
from maxtext.data.cache.team import Team
from maxtext.data.sources import Source
from maxtext.data.text import bpe
from maxtext.errors import UserError, refuse
from maxtext.io import storage
from maxtext.jobs import caches
from maxtext.jobs.builders import data
from maxtext.jobs.setup import Setup
from maxtext.runtime.cluster import Place

log = logging.getLogger(__name__)


def use(setup: Setup, sources: Sequence[Source], place: Place) -> None:
    """Gives the setup the tokenizer of its training text.

    A resumed run keeps the one that it began with, whatever has become of the text.
    """
    c, resumed = setup.config, setup.resumed_keys
    refuse(rules.obstacles_to_a_run(c))
    if resumed and not resumed.get("train_tokenizer"):
        raise UserError(
            f"the run {resumed.get('run_name')} began without train_tokenizer, and its weights "
            "know only that tokenizer; choose another run_name, or remove train_tokenizer"
        )
    path = resumed["tokenizer_path"] if resumed else _cached(c, sources, place)
    setup.use_tokenizer({"tokenizer_type": "huggingface", "tokenizer_path": path})


def _cached(c: Config, sources: Sequence[Source], place: Place) -> str:
    """Returns the tokenizer's folder, which it first fills if need be. The command holds it."""
    root = data.cache_folder(c)
    folder = f"{root}/{_name(c, sources)}"
    path = f"{folder}/{tokenizer_cache.FOLDER}"
    is_whole = functools.partial(tokenizer_cache.is_whole, folder)
    if not is_whole():
        storage.require_writable(root, "data_cache_dir")
    said = about.About("a tokenizer", caches.source_name(sources), f"BPE of {c.vocab_size:,}")
    with caches.filling(folder, said, place):
        if not is_whole():
            # One of the processes that see the folder does the work. Any would get the same files.
            with Team(f"{folder}/preparing", place) as team:
                team.await_arrivals(is_whole)
                if team.await_last_turn(is_whole):
                    _train(c, sources, folder)
    log.info(f"The tokenizer is the training text's own, of {c.vocab_size:,} tokens: {path}")
    return path


def _name(c: Config, sources: Sequence[Source]) -> str:
    """Returns a hash of all that the tokenizer depends on."""
    reading, side = data.reading(c, "train", has_tokenizer=True), data.side(c, "train")
    texts = [(Recipe(s.files, reading, None, c.max_documents).inputs(), s.weight) for s in sources]
    inputs = "bpe", bpe.VERSION, bpe.MAX_CHARACTERS, c.vocab_size, side and side.name, texts
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]


def _train(c: Config, sources: Sequence[Source], folder: str) -> None:
    log.info(f"Training a tokenizer, on up to {bpe.MAX_CHARACTERS:,} characters of the text")
    reading, side = data.reading(c, "train", has_tokenizer=True), data.side(c, "train")
    files, size = bpe.train(bpe.sample(sources, reading, c.max_documents, side), c.vocab_size)
    if size < c.vocab_size:
        names, advice = ";".join(source.name for source in sources), "give more text"
        if size > bpe.LEAST_TOKENS:
            advice += f", or set vocab_size={size} or less"
        elif side:
            advice = (
                f"eval_fraction={side.fraction:g} may hold out all of it; lower it, or {advice}"
            )
        raise UserError(
            f"train_tokenizer: the training text of {names} has too few different words for "
            f"vocab_size={c.vocab_size}; {advice}"
        )
    tokenizer_cache.write(folder, files)
