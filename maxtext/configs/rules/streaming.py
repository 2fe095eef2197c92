"""Rules for stream_data, under which the size of the data is not known beforehand."""

from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.schema import Config

# The keys that need all of the data, each with the way round.
_INSTEAD = {
    "eval_fraction": "set files aside, and name them in eval_files",
    "max_documents": "name fewer files, or lower steps",
    "reuse_example_batch": "set dataset_type=synthetic to time the step alone",
    "offline_data_dir": "stored logits are for rows that are known, so remove stream_data",
}


def obstacles(c: Config) -> Iterator[str]:
    """Refuses what cannot be streamed."""
    if not is_streamed(c):
        return
    if not data_keys.has_documents(c):
        yield (
            "stream_data=True is for documents, as in `maxtext train`; a fine-tune packs its "
            "examples by all of their lengths, so remove it"
        )
    for key, instead in _INSTEAD.items():
        if getattr(c, key):
            yield f"stream_data=True cannot go with {key}={getattr(c, key)}; {instead}"


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses a run whose length would follow from the data."""
    if is_streamed(c) and max(c.steps, c.learning_rate_schedule_steps) < 0:
        yield "steps=-1 follows the data, whose size stream_data=True does not know; set steps"


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of streaming where nothing is streamed, or shuffled."""
    keys = "stream_window", "stream_changed_files", "stream_cache_gb"
    if c.dataset_type == "synthetic":
        return dict.fromkeys(["stream_data", *keys], "dataset_type=synthetic reads no files")
    if not c.stream_data:
        return dict.fromkeys(keys, "stream_data is off")
    return {} if c.enable_data_shuffling else {"stream_window": "enable_data_shuffling is off"}


def is_streamed(c: Config) -> bool:
    """Returns whether the training files are tokenised while the run trains."""
    return c.stream_data and c.dataset_type != "synthetic"
