"""A job's data: from its keys to rows."""

import functools
import logging
import shlex
from typing import Any

from jax.sharding import Mesh

from maxtext.configs import data, loader, schema, training
from maxtext.configs.data import Split
from maxtext.configs.schema import Config
from maxtext.data.batch import Batch, pack_chains
from maxtext.data.cache import prepare
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.dataset import Dataset
from maxtext.data.datasets.examples import ExampleRecipe
from maxtext.data.datasets.mixture import Mixture
from maxtext.data.datasets.packing import PackedExamples
from maxtext.data.datasets.synthetic import Synthetic
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.loader import Loader
from maxtext.data.sources import Source
from maxtext.data.text.tokenizers import Tokenizer, load_tokenizer
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.reporting import console
from maxtext.runtime import cluster

PREPARE_TIMEOUT_SECONDS = 600  # A job does not hold its accelerators idle for longer than this.
log = logging.getLogger(__name__)


def with_room_for_tags(config: Config) -> Config:
    """The vocabulary grows to a multiple of 64 if the tags need that. It never shrinks."""
    tokenizer = Inputs(config).tokenizer if config.parallel_threads else None
    if not tokenizer or tokenizer.size <= config.vocab_size:
        return config
    size = -(-tokenizer.size // 64) * 64
    log.info(
        "vocab_size grows from %d to %d, for the tags of parallel_threads", config.vocab_size, size
    )
    return config.model_copy(update={"vocab_size": size})


class Inputs:
    def __init__(self, config: Config, timeout_seconds: float = PREPARE_TIMEOUT_SECONDS) -> None:
        self._config, self._timeout_seconds = config, timeout_seconds
        self._trained_on: set[str] = set()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(data.tokenizer_config(self._config), self._config.vocab_size)

    def named_splits(self) -> list[Split]:
        return ["train", "eval"] if data.has_eval_data(self._config) else ["train"]

    def loader(self, split: Split, mesh: Mesh) -> Loader:
        c, size = self._config, training.batch_size(self._config, split, mesh)
        return Loader(
            self.rows(split, size),
            size,
            c.max_target_length,
            mesh,
            workers=max(1, c.grain_worker_count),
            requests=c.grain_num_threads if storage.is_remote(data.cache_folder(c)) else 1,
        )

    def empty_batch(self) -> Batch:
        """With the fields of training's batches, and no rows."""
        c = self._config
        if c.use_sft:
            return PackedExamples.pack([], c.max_target_length)
        return pack_chains([], c.max_target_length, data.has_one_chain_a_row(c))

    def rows(self, split: Split, batch_size: int) -> Dataset:
        c = self._config
        if unread := data.unread_keys(c, split):
            log.warning("dataset_type=%s does not read %s", c.dataset_type, ", ".join(unread))
        if c.dataset_type == "synthetic" and not c.use_sft:
            return Synthetic(batch_size, c.max_target_length, c.vocab_size, c.data_shuffle_seed)
        sources, streams = zip(*self.streams(split), strict=True)
        return streams[0] if len(streams) == 1 else Mixture(streams, [s.weight for s in sources])

    def identity(self, rows: Dataset) -> dict[str, Any]:
        tokenizer = None if isinstance(rows, Synthetic) else self.tokenizer
        return {"tokenizer": tokenizer and tokenizer.fingerprint} | rows.identity()

    def streams(self, split: Split) -> list[tuple[Source, Any]]:
        c, streams = self._config, []
        for source in data.find_sources(c, split):
            paths = {file.path for file in source.files}
            if split == "train":
                self._trained_on |= paths
            elif both := paths & self._trained_on:
                log.warning("%s is both training and evaluation data", min(both))
            cache = self._cache(source, split)
            epochs = c.num_epoch if split == "train" else 1
            stream = (PackedExamples if c.use_sft else TokenStream)(
                cache, data.layout(c, split), epochs
            )
            notes = "".join(f"; {n:,} {what}" for what, n in stream.counts.items() if n)
            loses_examples = c.use_sft and ("skipped" in notes or "cut" in notes)
            level = logging.WARNING if loses_examples else logging.INFO
            log.log(level, f"{split} data: {stream.describe()}, from {source.name}{notes}")
            streams.append((source, stream))
        return streams

    def _cache(self, source: Source, split: Split) -> TokenCache:
        c, root = self._config, data.cache_folder(self._config)
        reading = data.reading(c, split, self.tokenizer is not None)
        inputs = source.files, reading, self.tokenizer, c.max_documents
        recipe = prepare.Recipe(*inputs)
        if c.use_sft:
            recipe = ExampleRecipe(*inputs, config=data.example_config(c, split))
        if not storage.exists(recipe.folder(root)):  # A finished cache may be read-only.
            storage.require_writable(root, "data_cache_dir")
        try:
            with console.progress(f"Preparing {source.name}") as show:
                cache = prepare.prepare(recipe, root, cluster.place(), show, self._timeout_seconds)
        except prepare.TooSlow as slow:
            raise UserError(
                f"tokenising {source.name} would take about {console.duration(slow.seconds)} here. "
                "Do it once, on as many hosts as you like, or take a part with max_documents=N:\n"
                f"  {self._prepare_command()}"
            ) from None
        except OSError as error:
            raise UserError(f"data_cache_dir: cannot write to {root}: {error}") from None
        if cache.documents == 0 and c.use_sft:
            counts = "; ".join(f"{count:,} {what}" for what, count in cache.counts.items())
            raise UserError(
                f"{source.name} has no example to train on ({counts or 'it is empty'}). Each needs "
                f"an assistant's turn that starts within max_target_length={c.max_target_length}"
            )
        if cache.documents == 0:
            raise UserError(f"{source.name} has no document to train on: {cache.skipped} are empty")
        if cache.greatest_id >= c.vocab_size and not c.use_sft:  # Examples are checked by row.
            raise UserError(
                f"{source.name} holds token id {cache.greatest_id}, and vocab_size={c.vocab_size}; "
                f"set vocab_size={cache.greatest_id + 1} or more"
            )
        return cache

    def _prepare_command(self) -> str:
        keys = [*schema.Data.model_fields, *schema.Tokenizer.model_fields]
        if self._config.use_sft:
            keys += [*schema.FineTuning.model_fields, "max_target_length", "sliding_window_size"]
        changed = loader.changed_keys(self._config, [*keys, "vocab_size", "eval_interval"])
        return shlex.join(["maxtext", "prepare", *changed])
