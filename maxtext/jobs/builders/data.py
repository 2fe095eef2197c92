"""Builds the configs of the data pipeline: its sources, its tokenizer and its rows."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Literal

from maxtext.configs.model_names import packaged_value
from maxtext.configs.schema import Config
from maxtext.configs.sft_data import DEFAULT_DATA
from maxtext.data import sources
from maxtext.data.datasets.examples import ExampleConfig
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.readers.documents import Reading
from maxtext.data.text import bundled, parallel_traces
from maxtext.data.text.tokenizer_folder import find_templates
from maxtext.data.text.tokenizers import TokenizerConfig
from maxtext.errors import UserError
from maxtext.io import hub, storage

Split = Literal["train", "eval"]
_FILE_KEYS = {"files": "{}_files", "grain": "grain_{}_files", "hf": "hf_{}_files"}
_DEMO_FILES = sources.PYTHON_LIBRARY + "/*.py"
_FILE_BUILDERS = ("parquet", "json", "arrow", "csv", "text")
log = logging.getLogger(__name__)


def _files_key(c: Config, split: Split) -> str:
    return _FILE_KEYS[c.dataset_type].format(split)


def _from_hub(c: Config) -> bool:
    return c.dataset_type == "hf" and c.hf_path not in _FILE_BUILDERS


def _missing_key(c: Config, split: Split) -> str:
    """Returns a key that would have to be set for the split to have data; empty if it has."""
    if c.dataset_type == "synthetic":
        return ""
    if c.dataset_type == "tfds":
        keys = ["dataset_path"]
    elif _from_hub(c):
        keys = ["hf_path"] if split == "train" else ["hf_eval_split", "hf_eval_files"]
    else:
        keys = [_files_key(c, split)]
        if c.dataset_type == "hf" and split == "train":
            keys.append("hf_data_dir")
    return "" if any(getattr(c, key) for key in keys) else keys[0]


def named_splits(c: Config) -> list[Split]:
    """Returns the splits that have data. tfds's default for evaluation counts if it is used."""
    has_eval_files = c.dataset_type in _FILE_KEYS and not _missing_key(c, "eval")
    return ["train", "eval"] if c.eval_interval > 0 or has_eval_files else ["train"]


def unread_keys(c: Config, split: Split) -> dict[str, str]:
    """Returns the keys that name data for another dataset_type, each with that type."""
    kinds = {template.format(split): kind for kind, template in _FILE_KEYS.items()}
    kinds |= {"dataset_path": "tfds", "hf_path": "hf"} if split == "train" else {}
    of_model = packaged_value(c.model_name, "dataset_path")
    given = (key for key in kinds if getattr(c, key) not in ("", _DEMO_FILES, of_model))
    return {key: kinds[key] for key in given if kinds[key] != c.dataset_type}


def require_named(c: Config, split: Split) -> None:
    """Raises UserError unless the keys name the split's data. It looks at no file."""
    on_demo = c.dataset_type == "files" and split == "train" and c.train_files == _DEMO_FILES
    if (on_demo or _missing_key(c, split)) and (unread := unread_keys(c, split)):
        key, kind = next(iter(unread.items()))
        raise UserError(
            f"{key} is set, but dataset_type={c.dataset_type} does not read it; "
            f"set dataset_type={kind}"
        )
    if not (key := _missing_key(c, split)):
        return
    if split == "eval":
        raise UserError(f"eval_interval={c.eval_interval} needs data to evaluate on: set {key}")
    demo = "maxtext train demo.yml train_files=my.txt"
    start = "maxtext sft dataset_type=files train_files=my.jsonl" if c.use_sft else demo
    raise UserError(
        f"no data is set: dataset_type={c.dataset_type} needs {key}. To train on a file of your "
        f"own, start from `{start}`"
    )


def find_sources(c: Config, split: Split) -> list[sources.Source]:
    """Returns the split's files: one source, or one for each part of a mixture."""
    require_named(c, split)
    if c.dataset_type == "synthetic":
        raise UserError("dataset_type=synthetic has no documents to prepare or inspect")
    if c.dataset_type == "tfds":
        if split == "train":
            return sources.from_tfds(c.dataset_path, c.dataset_name, c.train_split)
        return sources.from_tfds(c.dataset_path, c.eval_dataset_name, c.eval_split)
    key = _files_key(c, split)
    if _from_hub(c):
        part = c.train_split if split == "train" else c.hf_eval_split or "train"
        is_default = c.use_sft and c.hf_path == DEFAULT_DATA and split == "train"
        with _naming_the_default() if is_default else contextlib.nullcontext():
            return sources.from_hub(
                c.hf_path, c.hf_name, c.hf_data_dir, getattr(c, key), part, c.hf_access_token
            )
    folder = c.hf_data_dir if c.dataset_type == "hf" else ""
    if not getattr(c, key):
        return sources.from_folder("hf_data_dir", folder, c.train_split)
    part = c.train_split if split == "train" else c.hf_eval_split or "eval"
    found = sources.from_patterns(key, getattr(c, key), folder, part)
    return found if split == "train" else [sources.joined(found)]  # Each row counts once.


@contextlib.contextmanager
def _naming_the_default() -> Iterator[None]:
    """Says that the data is fine-tuning's default, also if the hub does not give it."""
    said = f"{DEFAULT_DATA}, which fine-tuning takes unless other data is named"
    log.info("The data is %s", said)
    try:
        yield
    except hub.Unavailable as error:
        raise UserError(
            f"the data is {said}, but {error.cause}. To train on a file of your own, add "
            "dataset_type=files train_files=my.jsonl"
        ) from None


def tokenizer_config(c: Config) -> TokenizerConfig:
    """Returns the tokenizer's config, with the chat template read from its file."""
    if c.tokenizer_type == "bytes" and c.tokenizer_path:
        raise UserError(
            "tokenizer_type=bytes reads no tokenizer_path; set tokenizer_type to sentencepiece, "
            "tiktoken or huggingface"
        )
    template = c.chat_template
    if c.chat_template_path and not template:
        path = storage.absolute(c.chat_template_path)
        if not storage.exists(path) or storage.is_folder(path):
            advice = bundled.template_advice(path)
            raise UserError(f"chat_template_path: there is no file {path}{advice}")
        if not find_templates(template := storage.read(path).decode("utf-8-sig", "replace")):
            raise UserError(f'chat_template_path: {path} has no "chat_template"')
    elif c.chat_template_path:
        raise UserError("chat_template and chat_template_path are both set; choose one")
    tags = tuple(parallel_traces.TAGS) if c.parallel_threads else ()
    return TokenizerConfig(
        c.tokenizer_type, c.tokenizer_path, c.add_bos, c.add_eos, c.hf_access_token, template, tags
    )


def example_config(c: Config, split: Split) -> ExampleConfig:
    """Returns how a split's records become examples for fine-tuning."""
    if c.train_on_joined_threads and not c.parallel_threads:
        raise UserError("train_on_joined_threads needs parallel_threads=True")
    return ExampleConfig(
        columns=getattr(c, f"{split}_data_columns"),
        length=c.max_target_length,
        truncate=c.use_truncation,
        vocab_size=c.vocab_size,
        window=c.sliding_window_size,
        completion_only=c.sft_train_on_completion_only,
        parallel_threads=c.parallel_threads,
        train_on_joined_threads=c.train_on_joined_threads,
    )


def reading(c: Config, split: Split, has_tokenizer: bool) -> Reading:
    """Returns how a split's files are read."""
    column, *others = getattr(c, f"{split}_data_columns")
    if others and not c.use_sft:
        raise UserError(f"{split}_data_columns takes one column; more are for `maxtext sft`")
    builder = c.hf_path if c.dataset_type == "hf" and not _from_hub(c) else ""
    # To `datasets`, each line of plain text is a document.
    by_line = c.dataset_type == "hf" and c.text_documents == "file"
    accepts_text = has_tokenizer and getattr(c, f"tokenize_{split}_data")
    return Reading(column, "line" if by_line else c.text_documents, accepts_text, builder)


def layout(c: Config, split: Split) -> RowLayout:
    """Returns how a split's rows are filled and ordered. Evaluation is never shuffled."""
    shuffled = split == "train" and c.enable_data_shuffling
    seed = c.data_shuffle_seed if shuffled else None
    return RowLayout(c.max_target_length, c.packing, c.use_truncation, seed)


def cache_folder(c: Config) -> str:
    """Returns the folder of the token caches."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return storage.absolute(c.data_cache_dir or f"{home}/maxtext/data")


def open_requests(c: Config) -> int:
    """Returns the requests that each of a loader's workers keeps open: 1 unless it has a bucket."""
    in_bucket = storage.is_remote(cache_folder(c)) or storage.is_remote(c.offline_data_dir)
    return c.grain_num_threads if in_bucket else 1
