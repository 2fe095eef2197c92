"""Chooses the keys with which `maxtext eval` reads held-out data.

Keys that the user gave come first. The rest are taken from the run that made the weights, if it was
one of ours. The first row of the data decides whether it is read as documents, as by `maxtext
train`, or as examples, as by `maxtext sft`.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from maxtext.configs import data_keys, loader
from maxtext.configs.schema import Config
from maxtext.configs.short_form import SFT_FILE
from maxtext.data.conversations import cells, layouts
from maxtext.data.conversations.chat import Chat
from maxtext.data.readers import records
from maxtext.data.readers.stream import open_stream
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.builders import data
from maxtext.jobs.corpus import Examples
from maxtext.jobs.setup import Setup

_NAMING_DATA = (
    *("dataset_type", "train_files", "eval_files", "eval_fraction", "dataset_path", "dataset_name"),
    *("eval_dataset_name", "train_split", "eval_split", "grain_train_files", "grain_eval_files"),
    *("hf_path", "hf_name", "hf_data_dir", "hf_train_files", "hf_eval_files", "hf_eval_split"),
)
# Keys that change the loss, and so are taken from the run: the first for any data, and the second
# only for data of the kind that the run trained on (documents, or examples).
_OF_ANY_RUN = "packing", "text_documents", "data_shuffle_seed"
_OF_A_LIKE_RUN = "use_truncation", "sft_train_on_completion_only", "train_on_joined_threads"
# Beside token ids, these say which of them count, or how they branch.
_OF_EXAMPLES = (
    *("parents", "weights", "labels", "attention_mask", "position_ids", "seq_lengths", "loss_mask"),
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
)
# As in a short `sft` command, a row holds the longest example, within these bounds.
_SHORTEST_ROW, _LONGEST_ROW, _MULTIPLE = 512, 8192, 128
log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    columns: list[str]
    has_examples: bool  # Whether it is read as by `maxtext sft`, and not as documents.
    has_text: bool


def is_asked_for(c: Config, given: Collection[str]) -> bool:
    """Returns whether the user's own keys name held-out data."""
    return _is_named(c) and any(key in given for key in _NAMING_DATA)


def _is_named(c: Config) -> bool:
    has_own_files = c.dataset_type != "synthetic" and not data_keys.missing_key(c, "eval")
    return bool(c.eval_fraction or c.eval_files or has_own_files)


def settle_keys(setup: Setup, given: Collection[str]) -> None:
    """Changes the setup's config to read the held-out data, and logs what was understood.

    The keys that were `given` stay. The others follow the run that made the weights, if that was
    ours, so that the loss is the one which its own evaluation would give.

    Raises:
      UserError: if there is no such data, or the model has no positions for its rows.
    """
    trained = (own.keys for own in (setup.adapter, setup.weights) if own)
    run = next((keys for keys in trained if "use_sft" in keys), {})

    def take(keys: Collection[str], source: Mapping[str, Any]) -> list[str]:
        c = setup.config
        new = {k: source[k] for k in keys if k in source and k not in given}
        setup.config = c.model_copy(update=new)
        return [f"{key}={value}" for key, value in new.items() if value != getattr(c, key)]

    taken = []
    if not set(given) & set(_NAMING_DATA):
        taken += take([*_NAMING_DATA, "max_documents"], run)
    elif setup.config.eval_fraction and "train_files" not in given:
        taken += take(["dataset_type", "train_files", "max_documents"], run)
    elif setup.config.train_files and not _is_named(setup.config):
        taken += take(["eval_fraction", "max_documents"], run)
    if not _is_named(setup.config):
        raise UserError(
            "there is nothing to measure on: set eval_files=my.jsonl, or train_files with "
            "eval_fraction, or tasks"
        )
    taken += take(_OF_ANY_RUN, run)
    layout = _layout(setup, given, run)
    if layout.has_text:
        setup.tokenizer_for_text()
    else:
        setup.forgo_download_of_tokenizer()
    if is_like_the_run := bool(run) and run["use_sft"] == layout.has_examples:
        taken += take(_OF_A_LIKE_RUN, run)
    elif layout.has_examples:
        take(_OF_A_LIKE_RUN, loader.defaults(SFT_FILE).public())
    take(["train_data_columns", "eval_data_columns"], _columns(layout))
    setup.config = setup.config.model_copy(update={"use_sft": layout.has_examples})
    # A run may have sized its rows for its own examples, and would cut those of other files.
    if is_like_the_run and (not layout.has_examples or _is_of_the_run(setup.config, run)):
        taken += take(["max_target_length"], run)
    elif "max_target_length" not in given:
        length = _length_for_examples if layout.has_examples else _length_for_documents
        take(["max_target_length"], {"max_target_length": length(setup)})
    c = setup.config  # Examples may share a longer row, as each has its own positions.
    if 0 < c.trainable_position_size < c.max_target_length and not layout.has_examples:
        raise UserError(
            f"max_target_length={c.max_target_length} is over the model's context, "
            f"trainable_position_size={c.trainable_position_size}; lower it, or remove the key"
        )
    if taken:
        log.info(f"As in the run that made the weights: {' '.join(taken)}")
    log.info(_understood(setup.config, layout))


def _is_of_the_run(c: Config, run: Mapping[str, Any]) -> bool:
    """Returns whether the data is what the run evaluated on."""
    key = "train_files" if c.eval_fraction else "eval_files"
    own, theirs = getattr(c, key), run.get(key, "")
    return own == theirs or bool(
        own and theirs and storage.absolute(own) == storage.absolute(theirs)
    )


def _context(setup: Setup) -> int:
    """Returns the longest sequence that the model is made for, or 0 if that is not known."""
    return max(0, setup.config.trainable_position_size) or setup.weights.longest_position(0)


def _length_for_documents(setup: Setup) -> int:
    """Returns the usual length, or the model's context: beyond that, its loss means little."""
    usual = setup.config.max_target_length
    return min(_context(setup) or usual, usual)


def _length_for_examples(setup: Setup) -> int:
    context = _context(setup)
    most = min(context or _LONGEST_ROW, _LONGEST_ROW)
    lengths = Examples(setup, "eval").lengths(most)
    longest = int(lengths.max(initial=_SHORTEST_ROW))
    if too_long := int((lengths > most).sum()):
        limit = "the model's context" if most == context else "the longest usual row"
        log.warning(
            f"{too_long:,} of {len(lengths):,} examples are longer than {limit} of {most:,} "
            f"tokens, with up to {lengths.max():,}. What lies beyond it is not measured; "
            "max_target_length sets another length"
        )
    return min(most, longest + -longest % _MULTIPLE)


def _columns(layout: _Layout) -> dict[str, list[str]]:
    """Returns the keys that name the data's columns.

    Examples in a usual layout get ["messages"], with which `sft` detects each row's layout itself.
    """
    is_usual = layout.has_examples and layout.columns in layouts.USUAL_COLUMNS
    columns = ["messages"] if is_usual else layout.columns
    return {"train_data_columns": columns, "eval_data_columns": columns}


def _layout(setup: Setup, given: Collection[str], run: Mapping[str, Any]) -> _Layout:
    """Returns the layout of the data's first row."""
    c = setup.config
    key = f"{data_keys.files_split(c, 'eval')}_data_columns"
    named = [getattr(c, key)] if key in given else []
    of_the_run = [run[name] for name in (key, "train_data_columns") if name in run]
    place, fields = _first_record(c, [*named, ["text"], *of_the_run, *layouts.USUAL_COLUMNS])
    if not isinstance(fields, Mapping):  # The reader of documents takes it, or says what is wrong.
        return _Layout(getattr(c, key), c.use_sft, not isinstance(fields, list))
    row = layouts.Row(fields)
    known = [*named, *(names for names in of_the_run if all(map(row.has, names)))]
    try:
        columns = list(known[0]) if known else layouts.choose(row, ["messages"], lambda text: False)
    except ValueError:
        raise UserError(
            f"{place}: the columns {', '.join(map(str, row.names))[:300]} are of no usual layout, "
            f'such as "text", "tokens" or "messages"; name the right ones in {key}'
        ) from None
    value = cells.decoded(row.peek(columns[-1]))
    has_ids = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    if "use_sft" in given:
        has_examples = c.use_sft
    elif len(columns) > 1 or columns[0] in ("messages", "conversations"):
        has_examples = True
    elif has_ids:
        has_examples = any(map(row.has, _OF_EXAMPLES)) or bool(run.get("use_sft"))
    elif isinstance(value, list):
        has_examples = bool(value)
    else:
        has_examples = _is_an_example(setup, row.peek(columns[0]), run)
    return _Layout(columns, has_examples, not has_ids)


def _is_an_example(setup: Setup, text: Any, run: Mapping[str, Any]) -> bool:
    """Returns whether `sft` would have trained on this text. A run of `train` took it whole."""
    if not isinstance(text, str) or (run and not run["use_sft"]):
        return False
    if run and not run["sft_train_on_completion_only"]:
        return True
    tokenizer = setup.tokenizer_for_text()
    return bool(tokenizer and Chat(tokenizer, completion_only=True).assistant_turns(text))


def _first_record(c: Config, candidates: list[list[str]]) -> tuple[str, Any]:
    """Returns the place and the fields of the first record. Raises UserError if there is none."""
    split = data_keys.files_split(c, "eval")
    reading = data.reading(c.model_copy(update={"use_sft": True}), split, has_tokenizer=True)
    for source in (sources := data.find_sources(c, split)):
        for file in source.files:
            with open_stream(file) as stream:
                for place, fields in records.read(stream, reading, [x[0] for x in candidates]):
                    return f"{stream.path}, {stream.unit} {place}", fields
    raise UserError(f"{sources[0].name} is empty; name data to measure on")


def _understood(c: Config, layout: _Layout) -> str:
    columns = " and ".join(f'"{name}"' for name in layout.columns)
    if not layout.has_examples:
        kind = "text" if layout.has_text else "token ids"
        return f"The rows are documents ({kind} in {columns}), and all of their tokens count"
    if not layout.has_text:
        counted = "their own weights and masks say which tokens count"
        return f"The rows are examples (token ids in {columns}), as for `sft`: {counted}"
    counted = "the assistant's turns" if c.sft_train_on_completion_only else "all of their tokens"
    return f"The rows are conversations (in {columns}), as for `sft`: {counted} count"
