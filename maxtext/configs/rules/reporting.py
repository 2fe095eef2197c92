"""Evaluation and profiling."""

from maxtext.configs.schema import Config


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys that wait for an evaluation that never comes."""
    if c.eval_interval > 0:
        return {}
    return {"target_eval_loss": "nothing is evaluated unless eval_interval is positive"}
