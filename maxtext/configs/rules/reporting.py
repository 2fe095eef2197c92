"""Evaluation and profiling."""

from collections.abc import Iterator

from maxtext.configs.schema import Config


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Yields a refusal of NVIDIA's profiler on hardware that is not NVIDIA's."""
    if c.profiler == "nsys" and c.hardware in ("cpu", "tpu"):
        yield (
            f"profiler=nsys needs an NVIDIA GPU, but hardware={c.hardware}; use profiler=xplane, "
            "or remove the key"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys that wait for an evaluation that never comes."""
    if c.eval_interval > 0:
        return {}
    return {"target_eval_loss": "nothing is evaluated unless eval_interval is positive"}
