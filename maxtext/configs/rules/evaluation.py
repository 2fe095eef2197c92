"""Rules for a run's evaluation, and for what depends on it."""

from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.schema import Config

_OF_ANY_EVALUATION = (
    *("target_eval_loss", "eval_steps", "eval_per_device_batch_size"),
    *("keep_best_checkpoint", "eval_at_ends"),
)


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses early stopping, or a held-out share, that no evaluation would serve."""
    if c.early_stopping_patience and c.eval_interval <= 0:
        yield (
            f"early_stopping_patience={c.early_stopping_patience} counts evaluations during the "
            "run; set eval_interval, and eval_fraction or eval_files"
        )
    if c.eval_fraction and c.use_grpo and not c.num_test_batches:
        yield "eval_fraction holds prompts out, and num_test_batches=0 takes none; remove one"
    elif c.eval_fraction and not data_keys.evaluates(c):
        yield (
            f"eval_fraction={c.eval_fraction:g} holds data out, but with eval_at_ends=False "
            "nothing evaluates on it; set eval_interval, or remove one of them"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of what is not evaluated."""
    idle: dict[str, str] = {}
    if c.eval_interval <= 0:
        keys = () if data_keys.evaluates(c) else _OF_ANY_EVALUATION
        idle |= dict.fromkeys([*keys, "eval_start_step"], "eval_interval is not positive")
    if not c.early_stopping_patience:
        idle["early_stopping_min_delta"] = "early_stopping_patience is 0"
    return idle
