"""Rules for `maxtext sft`."""

from collections.abc import Iterator

from maxtext.configs.schema import Config


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses keys that mean pre-training."""
    if not c.use_sft:
        yield "use_sft=False is `maxtext train`; run that, or remove the key"
