"""Rules for profiling and trackers."""

from collections.abc import Iterator

from maxtext.configs.schema import Config

_OF_PROFILER = "profiler_steps", "skip_first_n_steps_for_profiler"


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Yields a refusal of a profile or of reports that cannot be made."""
    if c.profiler and not c.profiler_steps:
        yield f"profiler={c.profiler} needs profiler_steps=1 or more"
    if c.monitor_goodput and not c.goodput_upload_interval_seconds:
        yield "monitor_goodput needs goodput_upload_interval_seconds above 0"
    if c.profiler == "nsys" and c.hardware in ("cpu", "tpu"):
        yield (
            f"profiler=nsys needs an NVIDIA GPU, but hardware={c.hardware}; use profiler=xplane, "
            "or remove the key"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of what is switched off."""
    idle: dict[str, str] = {}
    if not c.profiler:
        idle |= dict.fromkeys(_OF_PROFILER, "no profiler is set")
    if not c.enable_wandb:
        idle |= dict.fromkeys(["wandb_project_name", "wandb_run_name"], "enable_wandb is off")
    if not c.monitor_goodput:
        idle["goodput_upload_interval_seconds"] = "monitor_goodput is off"
    return idle
