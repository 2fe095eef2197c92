"""Rules for train_tokenizer."""

from collections.abc import Iterator

from maxtext.configs.schema import WEIGHTS_KEYS, Config
from maxtext.data.cache.tokenizer_cache import is_trained_tokenizer
from maxtext.data.text.bpe import LEAST_TOKENS

_REMOVE = "remove train_tokenizer"


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses to train a tokenizer, unless a new model is pre-trained on text.

    A command that runs the model may be given the run's own keys, and takes the weights' tokenizer.
    """
    if not c.train_tokenizer:
        return
    if key := next((key for key in WEIGHTS_KEYS if getattr(c, key)), ""):
        yield (
            f"train_tokenizer is for a new model, and the weights of {key} know only their own "
            f"tokenizer; {_REMOVE}, or {key}"
        )
    elif c.teacher_overrides or c.offline_data_dir:
        yield f"train_tokenizer cannot be used with a teacher, whose tokens it needs; {_REMOVE}"
    elif key := next((key for key in ("use_sft", "use_dpo", "use_grpo") if getattr(c, key)), ""):
        yield f"train_tokenizer is for pre-training, not {key}; {_REMOVE}, or run `maxtext train`"
    elif c.tokenizer_path and not is_trained_tokenizer(c.tokenizer_path):  # A run records its own.
        yield "train_tokenizer and tokenizer_path both say which tokenizer to use; keep one of them"
    elif c.dataset_type == "synthetic" or not c.tokenize_train_data:
        key = "dataset_type=synthetic" if c.tokenize_train_data else "tokenize_train_data=False"
        yield f"train_tokenizer needs text, and {key} gives token ids; remove one of them"
    elif c.vocab_size <= LEAST_TOKENS:
        yield (
            f"train_tokenizer needs a vocab_size over {LEAST_TOKENS}, which the bytes and the "
            f"begin and end tokens take, and it is {c.vocab_size}; set vocab_size=2048, say"
        )
