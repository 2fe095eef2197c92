"""Turns the files that the config names into a `Dataset`.

`Corpus` finds the files, and tokenises them into a cache unless that exists. Its subclasses make
rows from the cache: `Documents` for pre-training, and `Examples` for fine-tuning.
"""

import abc
import copy
import functools
import logging
import math
import shlex
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from maxtext.configs import data_keys, loader, schema
from maxtext.configs.data_keys import Split
from maxtext.data import sources, trees
from maxtext.data.batch import Batch, pack_chains
from maxtext.data.cache import prepare
from maxtext.data.cache.recipe import Recipe
from maxtext.data.dataset import Dataset
from maxtext.data.datasets import example_summary, examples, notes
from maxtext.data.datasets.concatenation import Concatenation
from maxtext.data.datasets.items import Items
from maxtext.data.datasets.mixture import Mixture
from maxtext.data.datasets.packing import PackedExamples
from maxtext.data.datasets.synthetic import Synthetic
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.sources import Source
from maxtext.errors import UserError
from maxtext.jobs import caches, default_tokenizer, empty_sides, trained_tokenizer
from maxtext.jobs.builders import data
from maxtext.jobs.setup import Setup
from maxtext.reporting import console
from maxtext.runtime import cluster

PREPARE_TIMEOUT_SECONDS = 600  # A run refuses to tokenise for longer, while its devices idle.
log = logging.getLogger(__name__)

Rows = TypeVar("Rows", TokenStream, PackedExamples, Items)


def own_place() -> cluster.Place:
    """Returns this process's index, and the number of processes.

    It asks JAX if the processes have connected. Otherwise, as in `maxtext prepare`, it reads the
    launcher's environment variables.
    """
    if jax.distributed.is_initialized():
        return cluster.Place(jax.process_index(), jax.process_count())
    return cluster.place()


class Corpus(abc.ABC, Generic[Rows]):
    """The files of one split, as a `Dataset`. They are tokenised or read from cache on first use.

    With eval_fraction, both splits read the training files, and each keeps only its own documents.
    """

    # The keys that `maxtext prepare` needs to make the same cache.
    cache_keys: Sequence[str] = (
        *schema.Data.model_fields,
        *schema.Tokenizing.model_fields,
        *("vocab_size", "eval_interval"),
    )

    def __init__(self, setup: Setup, split: Split) -> None:
        self.setup, self.config, self.split = setup, setup.config, split
        self._files_split = data_keys.files_split(self.config, split)
        self._has_trained_tokenizer = False

    @abc.abstractmethod
    def recipe(self, source: Source) -> Recipe:
        """Returns the settings that turn one source's files into a token cache."""

    @abc.abstractmethod
    def open_rows(self, source: Source, opened: caches.Opened, epochs: int) -> Rows:
        """Returns the rows of one source's cache. Raises UserError if it cannot be trained on."""

    @abc.abstractmethod
    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        """See `Dataset.pack`. It opens nothing."""

    def dataset(self, batch_size: int) -> Dataset:
        """Returns the data set that a job reads, and warns of data keys that it will not read."""
        unread = data_keys.unread_keys(self.config, self._files_split)
        if not data_keys.evaluates(self.config):  # No eval corpus will warn of these.
            unread |= data_keys.unread_keys(self.config, "eval")
        if unread:
            kind = self.config.dataset_type
            log.warning("dataset_type=%s does not read %s", kind, ", ".join(unread))
        if self.setup.may_download:
            self.choose_tokenizer()
        return self

    def choose_tokenizer(self) -> None:
        """Opens the tokenizer that the keys name, trains one, or takes the model's default.

        This can change `setup.config`, so a job must call it before it builds its model.
        """
        setup, c = self.setup, self.setup.config
        if c.dataset_type == "synthetic":
            if not c.sample_after_training:
                setup.forgo_download_of_tokenizer()
            if c.enable_checkpointing:  # Opening it sets tokenizer_type, which checkpoints record.
                _ = setup.tokenizer
        elif c.train_tokenizer and self.split == "train":
            if not self._has_trained_tokenizer:
                trained_tokenizer.use(setup, self._sources, own_place())
            self._has_trained_tokenizer = True
        elif not setup.tokenizer and default_tokenizer.may_have_default(c) and self._is_text():
            setup.tokenizer_for_text()
        self.config = setup.config

    def _is_text(self) -> bool:
        c = self.config
        if self._files_split != "train" or (
            data_keys.has_documents(c) and not c.tokenize_train_data
        ):
            return False
        return any(self.recipe(source).starts_with_text() for source in self._sources)

    @functools.cached_property
    def _sources(self) -> list[Source]:
        return data.find_sources(self.config, self._files_split)

    def open(self, timeout_seconds: float) -> list[tuple[Source, Rows]]:
        """Tokenises each source if need be, logs its size, and returns it with its rows.

        Raises UserError if tokenising is expected to take longer than `timeout_seconds`.
        """
        self.choose_tokenizer()
        opened = []
        for source in self._sources:
            self._note_files(source)
            rows = self.open_rows(source, self._cache(source, timeout_seconds), self.epochs)
            opened.append((source, rows))
        opened = empty_sides.without_empty(self.config, self.split, opened)
        for source, rows in opened:
            notes = "".join(f"; {count:,} {what}" for what, count in rows.counts.items() if count)
            if self.split == "eval":
                notes = notes.replace(examples.TRAINED_TOKENS, "tokens evaluated")
            message = f"{self.split} data: {rows.describe()}, from {source.name}{notes}"
            log.log(logging.WARNING if self.loses_data(rows) else logging.INFO, message)
            is_said = self.split != self._files_split and self.setup.training_files
            for warning in [] if is_said else self.warnings(rows):
                log.warning("%s data: %s", self._files_split, warning)
        return opened

    def _note_files(self, source: Source) -> None:
        """Warns of files that may belong to the other split."""
        paths = {file.path for file in source.files}
        if self.split == "train":
            self.setup.training_files |= paths
            if held_out := sources.held_out_files(source):
                log.warning(
                    f"{len(held_out):,} of the training files are named as held-out data, such "
                    f"as {held_out[0]}. If that is not meant, name only the others"
                )
        elif self._files_split == "eval" and (both := paths & self.setup.training_files):
            log.warning("%s is both training and evaluation data", min(both))

    @property
    def epochs(self) -> int:
        """The number of passes over the data."""
        return self.config.num_epoch if self.split == "train" else 1

    def warnings(self, rows: Rows) -> list[str]:
        """Returns warnings to log about these rows."""
        return []

    def loses_data(self, rows: Rows) -> bool:
        """Returns whether these rows leave out data, so that their summary is a warning."""
        return False

    @property
    def count(self) -> float:
        """See `Dataset.count`."""
        return self._rows.count

    def row(self, index: int) -> list[Any]:
        """See `Dataset.row`."""
        return self._rows.row(index)

    def identity(self) -> dict[str, Any]:
        """Returns a fingerprint of the tokenizer and the rows, which a resumed run compares."""
        of_rows, tokenizer = self._rows.identity(), self.setup.tokenizer
        return {"tokenizer": tokenizer and tokenizer.fingerprint} | of_rows

    @functools.cached_property
    def _opened(self) -> list[tuple[Source, Rows]]:
        return self.open(PREPARE_TIMEOUT_SECONDS)

    @functools.cached_property
    def _rows(self) -> Dataset:
        found, parts = zip(*self._opened, strict=True)
        if len(parts) == 1:
            return parts[0]
        if self.split == "eval":
            return Concatenation(parts)
        return Mixture(parts, [own.weight for own in found])

    def _recipe_arguments(self, source: Source) -> tuple[Any, ...]:
        tokenizer = self.setup.tokenizer
        reading = data.reading(self.config, self._files_split, has_tokenizer=tokenizer is not None)
        return source.files, reading, tokenizer, self.config.max_documents

    def _cache(self, source: Source, timeout_seconds: float) -> caches.Opened:
        return self._open_cache(self.recipe(source), source, timeout_seconds)

    def _open_cache(
        self,
        recipe: Recipe,
        source: Source,
        timeout_seconds: float,
        needs_index: bool = False,
    ) -> caches.Opened:
        root = data.cache_folder(self.config)
        needs_index |= self.config.eval_fraction > 0
        try:
            return caches.open_cache(
                recipe, source, root, own_place(), timeout_seconds, needs_index
            )
        except prepare.TooSlow as slow:
            command = ["maxtext", "prepare", *loader.changed_keys(self.config, self.cache_keys)]
            can_stream = self.split == "train" and data_keys.has_documents(self.config)
            do = "Set stream_data=True to tokenise it while training. Or do" if can_stream else "Do"
            raise UserError(
                f"tokenising {source.name} would take about {console.duration(slow.seconds)} here. "
                f"{do} it once, on as many hosts as you like, or take a part with "
                f"max_documents=N:\n  {shlex.join(command)}"
            ) from None


class Documents(Corpus[TokenStream]):
    """Pre-training data: documents that are concatenated and then cut into rows."""

    def dataset(self, batch_size: int) -> Dataset:
        c, files = self.config, super().dataset(batch_size)
        if c.dataset_type == "synthetic":
            return Synthetic(batch_size, c.max_target_length, c.vocab_size, c.data_shuffle_seed)
        return files

    def recipe(self, source: Source) -> Recipe:
        return Recipe(*self._recipe_arguments(source))

    def open_rows(self, source: Source, opened: caches.Opened, epochs: int) -> TokenStream:
        c, cache = self.config, opened.cache
        if cache.documents == 0:
            raise UserError(f"{source.name} has no document to train on: {cache.skipped} are empty")
        if cache.greatest_id >= self.config.vocab_size:
            raise UserError(
                f"{source.name} holds token id {cache.greatest_id}, and vocab_size="
                f"{self.config.vocab_size}; set vocab_size={cache.greatest_id + 1} or more"
            )
        return TokenStream(
            cache, data.layout(c, self.split), epochs, opened.index, data.side(c, self.split)
        )

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        return pack_chains(rows, length, is_causal=not self.config.packing)

    def warnings(self, rows: TokenStream) -> list[str]:
        tokenizer, cache = self.setup.tokenizer, rows.cache
        if tokenizer is None:
            return []
        first, size = cache.read_tokens(0, 2), int(cache.read_lengths(0, 1)[0])
        ends = {"starts": (first, tokenizer.prefix)}
        ends["ends"] = cache.read_tokens(size - 2, size), tokenizer.suffix
        return [
            f"the first document {where} with two {tokenizer.name(int(token[0]))}. If the files "
            f"hold text, an earlier release made {cache.folder}: delete it to have one"
            for where, (ids, token) in ends.items()
            if size > 2 and ids.tolist() == token.tolist() * 2
        ]


class Examples(Corpus[PackedExamples]):
    """Fine-tuning data: conversations or trees of tokens, each packed whole into a row."""

    cache_keys = (
        *Corpus.cache_keys,
        *schema.FineTuning.model_fields,
        *("max_target_length", "sliding_window_size"),
    )

    def recipe(self, source: Source) -> examples.ExampleRecipe:
        config = data.example_config(self.config, self._files_split)
        return examples.ExampleRecipe(*self._recipe_arguments(source), config=config)

    def summary(self) -> example_summary.ExampleSummary:
        """Returns statistics of the split's examples over all sources, which it opens."""
        return example_summary.total([rows.summary for _, rows in self._opened])

    def lengths(self, up_to: int) -> np.ndarray:
        """Returns the length before truncation of each example that has a token to train on.

        It includes examples that eval_fraction holds out. It tokenises the files as for
        max_target_length=`up_to`. If that is a power of two, the cache is reused for any shorter
        max_target_length that all the examples fit.
        """
        self.choose_tokenizer()
        longest, found = copy.copy(self), []
        longest.config = self.config.model_copy(update={"max_target_length": up_to})
        # Only a command that runs the model keeps accelerators waiting.
        timeout_seconds = PREPARE_TIMEOUT_SECONDS if self.setup.may_download else math.inf
        for source in self._sources:
            recipe = longest.recipe(source)
            opened = longest._open_cache(recipe, source, timeout_seconds, needs_index=True)
            entries = opened.entries()
            found.append(entries["length"][entries["targets"] > 0])
        return np.concatenate(found, dtype=np.int64)

    def _cache(self, source: Source, timeout_seconds: float) -> caches.Opened:
        """Returns the source's cache. One made for longer rows serves if all its examples fit."""
        recipe, root = self.recipe(source), data.cache_folder(self.config)
        if longer := caches.stand_in(recipe, root):
            opened = self._open_cache(longer, source, timeout_seconds, needs_index=True)
            if opened.entries()["kept_length"].max(initial=0) <= recipe.config.length:
                return opened
            opened.hold.release()
        return self._open_cache(recipe, source, timeout_seconds)

    def open_rows(self, source: Source, opened: caches.Opened, epochs: int) -> PackedExamples:
        c, cache = self.config, opened.cache
        if cache.documents == 0:
            counts, noted = notes.separate(cache.counts)
            causes = [*(f"{count:,} {what}" for what, count in counts.items()), *map(str, noted)]
            raise UserError(
                f"{source.name} has no example to train on ({'; '.join(causes) or 'it is empty'}). "
                "Each needs an assistant's turn that is not blank, and starts within "
                f"max_target_length={self.config.max_target_length}"
            )
        return PackedExamples(
            cache, data.layout(c, self.split), epochs, opened.index, data.side(c, self.split)
        )

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        return trees.pack_forests(rows, length)

    def loses_data(self, rows: PackedExamples) -> bool:
        return any(rows.counts.get(label) for label in examples.LOSSES)

    def warnings(self, rows: PackedExamples) -> list[str]:
        return list(map(str, rows.notes))
