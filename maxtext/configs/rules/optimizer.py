"""The rules between the keys of the optimizer and its schedule."""

from collections.abc import Iterator

from maxtext.configs.schema import Config

_OF_MUON = "muon_beta", "muon_weight_decay", "muon_consistent_rms"
_NOT_OF_SGD = (
    *("adam_b1", "adam_b2", "adam_eps", "adam_eps_root", "adam_weight_decay", "adamw_mask"),
    *("mu_dtype", "optimizer_memory_host_offload", "shard_optimizer_over_data"),
)
_OF_WSD = "wsd_decay_steps_fraction", "wsd_decay_style"
_OF_SPIKES = "skip_step_interval", "skip_step_scaling_factor"


def obstacles(c: Config) -> Iterator[str]:
    """Yields a message if the warm-up and the decay would overlap."""
    if c.lr_schedule_type == "wsd" and c.warmup_steps_fraction + c.wsd_decay_steps_fraction > 1:
        yield (
            f"warmup_steps_fraction={c.warmup_steps_fraction:g} and wsd_decay_steps_fraction="
            f"{c.wsd_decay_steps_fraction:g} are more than the whole schedule; lower one, so that "
            "they add up to 1 at most"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of the optimizers, the schedule and the options that are not chosen."""
    idle: dict[str, str] = {}
    if c.opt_type != "muon":
        idle |= dict.fromkeys(_OF_MUON, f"opt_type is {c.opt_type}, and not muon")
    else:
        idle["adamw_mask"] = "opt_type=muon decays all weights, as in MaxText"
    if c.opt_type == "sgd":
        idle |= dict.fromkeys(_NOT_OF_SGD, "opt_type=sgd has no moments and no weight decay")
    if c.lr_schedule_type != "wsd":
        idle |= dict.fromkeys(_OF_WSD, f"lr_schedule_type is {c.lr_schedule_type}, and not wsd")
    if not c.skip_step_on_spikes:
        idle |= dict.fromkeys(_OF_SPIKES, "skip_step_on_spikes is off")
    if c.weight_dtype != "float32":
        idle["grad_dtype"] = "it rounds only the gradients of float32 weights"
    return idle
