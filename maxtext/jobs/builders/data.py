"""Builds the configs of the data pipeline: its sources, its tokenizer and its rows."""

import contextlib
import logging
from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.data_keys import Split
from maxtext.configs.default_data import DefaultData, default_data
from maxtext.configs.rules import data as rules
from maxtext.configs.schema import Config
from maxtext.data import sources
from maxtext.data.cache import catalog
from maxtext.data.datasets.examples import ExampleConfig
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.split import Side
from maxtext.data.readers.documents import Reading
from maxtext.data.text import bundled, parallel_traces
from maxtext.data.text.tokenizer_folder import find_templates
from maxtext.data.text.tokenizers import TokenizerConfig
from maxtext.errors import UserError, refuse
from maxtext.io import hub, storage

log = logging.getLogger(__name__)


def find_sources(c: Config, split: Split) -> list[sources.Source]:
    """Returns the split's files: one source, or one for each part of a mixture."""
    refuse(rules.unnamed(c, split))
    if c.dataset_type == "synthetic":
        raise UserError("dataset_type=synthetic has no documents to prepare or inspect")
    if c.dataset_type == "custom":
        raise UserError(
            "dataset_type=custom names no files: only a run reads it, through the method `dataset` "
            "of its custom_job. Name files with dataset_type=files, and train_files or eval_files"
        )
    if c.dataset_type == "tfds":
        if split == "train":
            return sources.from_tfds(c.dataset_path, c.dataset_name, c.train_split)
        return sources.from_tfds(c.dataset_path, c.eval_dataset_name, c.eval_split)
    key = data_keys.files_key(c, split)
    if data_keys.takes_questions(c):
        return _questions(c, split)
    if data_keys.is_from_hub(c):
        part = c.train_split if split == "train" else c.hf_eval_split or "train"
        default = default_data(c)
        is_default = default and c.hf_path == default.path and split == "train"
        with _naming_the_default(default) if default and is_default else contextlib.nullcontext():
            return sources.from_hub(
                c.hf_path, c.hf_name, c.hf_data_dir, getattr(c, key), part, c.hf_access_token
            )
    folder = c.hf_data_dir if c.dataset_type == "hf" else ""
    if not getattr(c, key):
        return sources.from_folder("hf_data_dir", folder, c.train_split)
    part = c.train_split if split == "train" else c.hf_eval_split or "eval"
    found = sources.from_patterns(key, getattr(c, key), folder, part)
    return found if split == "train" else [sources.joined(found)]  # Each row counts once.


def _questions(c: Config, split: Split) -> list[sources.Source]:
    """Returns the files that MaxText's RL reads: the split's own, or else those of the hub."""
    key, part = f"hf_{split}_files", getattr(c, f"{split}_split")
    if pattern := getattr(c, key):
        return [sources.joined(sources.from_patterns(key, pattern, c.hf_data_dir, part))]
    name = data_keys.questions_name(c, split)
    try:
        return sources.from_hub(name, c.hf_subset, "", "", part, c.hf_access_token)
    except hub.Unavailable as error:
        own = "train_files=my.jsonl" if split == "train" else f"{key}, or num_test_batches=0"
        raise UserError(
            f"the {split} data is {name} on the hub, but {error.cause}. For a file of your own, "
            f"set {own}"
        ) from None


@contextlib.contextmanager
def _naming_the_default(default: DefaultData) -> Iterator[None]:
    """Says that the data is the job's default, also if the hub does not give it."""
    said = f"{default.path}, which {default.job} takes unless other data is named"
    log.info("The data is %s", said)
    try:
        yield
    except hub.Unavailable as error:
        raise UserError(
            f"the data is {said}, but {error.cause}. To train on a file of your own, add "
            "train_files=my.jsonl"
        ) from None


def tokenizer_config(c: Config) -> TokenizerConfig:
    """Returns the tokenizer's config, with the chat template read from its file."""
    refuse(rules.tokenizer(c))
    template = c.chat_template
    if c.chat_template_path:
        path = storage.absolute(c.chat_template_path)
        if not storage.exists(path) or storage.is_folder(path):
            advice = bundled.template_advice(path)
            raise UserError(f"chat_template_path: there is no file {path}{advice}")
        if not find_templates(template := storage.read(path).decode("utf-8-sig", "replace")):
            raise UserError(f'chat_template_path: {path} has no "chat_template"')
    tags = tuple(parallel_traces.TAGS) if c.parallel_threads else ()
    return TokenizerConfig(
        c.tokenizer_type, c.tokenizer_path, c.add_bos, c.add_eos, c.hf_access_token, template, tags
    )


def example_config(c: Config, split: Split) -> ExampleConfig:
    """Returns how a split's records become examples for fine-tuning."""
    refuse(rules.threads(c))
    learned = c.trainable_position_size, c.teacher_overrides.get("trainable_position_size", -1)
    return ExampleConfig(
        columns=getattr(c, f"{split}_data_columns"),
        length=c.max_target_length,
        truncate=c.use_truncation,
        vocab_size=c.vocab_size,
        window=c.sliding_window_size,
        completion_only=c.sft_train_on_completion_only,
        parallel_threads=c.parallel_threads,
        train_on_joined_threads=c.train_on_joined_threads,
        positions=min((size for size in learned if 0 < size < c.max_target_length), default=0),
    )


def reading(c: Config, split: Split, has_tokenizer: bool) -> Reading:
    """Returns how a split's files are read."""
    refuse(rules.columns(c, split))
    column = getattr(c, f"{split}_data_columns")[0]
    builder = c.hf_path if c.dataset_type == "hf" and not data_keys.is_from_hub(c) else ""
    # To `datasets`, each line of plain text is a document.
    by_line = c.dataset_type == "hf" and c.text_documents == "file"
    accepts_text = has_tokenizer and getattr(c, f"tokenize_{split}_data")
    return Reading(column, "line" if by_line else c.text_documents, accepts_text, builder)


def layout(c: Config, split: Split) -> RowLayout:
    """Returns how a split's rows are filled and ordered. Evaluation is never shuffled."""
    shuffled = split == "train" and c.enable_data_shuffling
    seed = c.data_shuffle_seed if shuffled else None
    return RowLayout(c.max_target_length, c.packing, c.use_truncation, seed)


def side(c: Config, split: Split) -> Side | None:
    """Returns the split's side of the training files; None without eval_fraction."""
    return Side(c.eval_fraction, c.data_shuffle_seed, split == "eval") if c.eval_fraction else None


def cache_folder(c: Config) -> str:
    """Returns the folder of the token caches."""
    return catalog.root_folder(c.data_cache_dir)


def loader_threads(c: Config) -> tuple[int, int]:
    """Returns a loader's workers, and the requests of each."""
    return max(1, c.grain_worker_count), open_requests(c)


def open_requests(c: Config) -> int:
    """Returns the requests that each of a loader's workers keeps open: 1 unless it has a bucket."""
    in_bucket = storage.is_remote(cache_folder(c)) or storage.is_remote(c.offline_data_dir)
    return c.grain_num_threads if in_bucket else 1
