"""Rules for the data: that it is named, and how it is read.

A command that reads data and does not train applies each of them when it gets that far.
"""

from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses a run whose keys name no data, or read it in two ways."""
    splits: list[Split] = [] if c.offline_data_dir else ["train"]  # Stored logits have the tokens.
    if data_keys.evaluates(c):
        splits += [] if c.eval_fraction else ["eval"]
        if c.dataset_type == "synthetic" and c.eval_steps < 0 and not c.eval_fraction:
            yield "synthetic data never ends, so eval_steps must be positive"
    if c.dataset_type == "synthetic" and "train" in splits:
        yield from _synthetic(c)
    for split in splits:
        yield from unnamed(c, split)
    if c.dataset_type != "synthetic":
        for split in splits:
            yield from columns(c, split)
        yield from threads(c) if c.use_sft and splits else ()
    if c.dataset_type != "synthetic" or c.enable_checkpointing:  # A checkpoint holds it.
        yield from tokenizer(c)


def _synthetic(c: Config) -> Iterator[str]:
    if c.use_sft:
        yield "dataset_type=synthetic has no conversations to fine-tune on; use `maxtext train`"
    elif max(c.steps, c.learning_rate_schedule_steps) < 0 and data_keys.has_documents(c):
        yield "steps=-1 follows the data, and dataset_type=synthetic has no end; set steps"


def unnamed(c: Config, split: Split) -> Iterator[str]:
    """Refuses keys that do not name the split's data."""
    key, unread = data_keys.missing_key(c, split), data_keys.unread_keys(c, split)
    if unread and (key or (split == "train" and data_keys.is_the_demos(c))):
        key, kind = next(iter(unread.items()))
        yield (
            f"{key} is set, but dataset_type={c.dataset_type} does not read it; "
            f"set dataset_type={kind}"
        )
    elif key and split == "eval":
        asker = f"eval_interval={c.eval_interval}" if c.eval_interval > 0 else "evaluation"
        yield f"{asker} needs data to evaluate on: set {key}, or eval_fraction=0.1"
    elif key:
        demo = "maxtext train demo.yml train_files=my.txt"
        job = "rl" if c.use_grpo else "dpo" if c.use_dpo else "sft"
        start = demo if data_keys.has_documents(c) else f"maxtext {job} train_files=my.jsonl"
        yield (
            f"no data is set: dataset_type={c.dataset_type} needs {key}. To train on a file of "
            f"your own, start from `{start}`"
            + (". If custom_job has the data, set dataset_type=custom" if c.custom_job else "")
        )


def columns(c: Config, split: Split) -> Iterator[str]:
    """Refuses several columns of documents."""
    if len(getattr(c, f"{split}_data_columns")) > 1 and data_keys.has_documents(c):
        yield f"{split}_data_columns takes one column; more are for `maxtext sft`"


def tokenizer(c: Config) -> Iterator[str]:
    """Refuses keys that name two tokenizers, or two templates."""
    if c.tokenizer_type == "bytes" and c.tokenizer_path:
        yield (
            "tokenizer_type=bytes reads no tokenizer_path; set tokenizer_type to sentencepiece, "
            "tiktoken or huggingface"
        )
    if c.chat_template and c.chat_template_path:
        yield "chat_template and chat_template_path are both set; choose one"


def threads(c: Config) -> Iterator[str]:
    """Refuses joined threads where there are no threads."""
    if c.train_on_joined_threads and not c.parallel_threads:
        yield "train_on_joined_threads needs parallel_threads=True"
