"""Rules for `maxtext dpo`."""

from collections.abc import Iterator

from maxtext.configs.post_training_keys import DpoSection, section
from maxtext.configs.rules import post_training
from maxtext.configs.schema import Config


def obstacles(c: Config) -> Iterator[str]:
    """Refuses data that cannot be read as pairs."""
    if not c.use_dpo:
        yield "use_dpo=False is `maxtext train`; run that, or remove the key"
    if c.dataset_type == "synthetic":
        yield "dataset_type=synthetic has no preference pairs; set train_files"
    for key in "train_data_columns", "eval_data_columns":
        if len(getattr(c, key)) < 2:
            yield f"{key} must name [chosen, rejected] or [prompt, chosen, rejected]"
    if c.max_target_length < 2:
        yield "max_target_length=1 has no room for a prompt and an answer; raise it"


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses what the loss has no place for."""
    dpo = section(c, DpoSection)
    if dpo.algo == "ipo" and dpo.dpo_label_smoothing:
        yield "dpo.algo=ipo takes no dpo.dpo_label_smoothing; remove one of them"
    yield from post_training.z_loss(c)
