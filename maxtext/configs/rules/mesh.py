"""Rules for the mesh and the batch that hold on any number of devices.

What depends on that number is checked when the devices are known, in `parallel/mesh.py` and
`jobs/builders/batches.py`.
"""

import math
from collections.abc import Iterator

from maxtext.configs import data_keys
from maxtext.configs.schema import Config


def least_size(c: Config, axis: str) -> int:
    """Returns the size of a mesh axis. Where a -1 leaves that open, it is a multiple of this."""
    return abs(math.prod(_sizes(c, axis).values()))


def is_open(c: Config, axis: str) -> bool:
    """Returns whether a -1 leaves the size of a mesh axis to the number of devices."""
    return -1 in _sizes(c, axis).values()


def obstacles_to_a_model(c: Config) -> Iterator[str]:
    """Refuses sizes that no devices could have."""
    for network in "ici", "dcn":
        if len(rests := [key for key, size in _sizes(c, network).items() if size == -1]) > 1:
            keys = ", ".join(f"{key}=-1" for key in rests)
            yield f"{keys}: only one of them can be -1; set {rests[0]}=1, or another size"
    yield from uneven_experts(c.num_experts, least_size(c, "expert"))
    across = _sizes(c, "dcn")
    product, has_rest = abs(math.prod(across.values())), -1 in across.values()
    if c.num_slices > 0 and (c.num_slices % product if has_rest else c.num_slices != product):
        keys = ", ".join(f"{key}={size}" for key, size in across.items() if size != 1)
        yield (
            f"{keys or 'the dcn_*_parallelism keys'} do not divide the {c.num_slices} slices of "
            f"num_slices: their product must be {c.num_slices}, and one of them may be -1"
        )


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses a batch that the mesh could not split."""
    yield from uneven_context(c, least_size(c, "context"))
    yield from _too_few_rows(c, "per_device_batch_size")
    if c.global_batch_size % c.gradient_accumulation_steps:
        yield (
            f"global_batch_size={c.global_batch_size} does not divide into "
            f"gradient_accumulation_steps={c.gradient_accumulation_steps} microbatches; give only "
            "one of them"
        )


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses an evaluation batch that the mesh could not split."""
    if data_keys.evaluates(c) and c.eval_per_device_batch_size:
        yield from _too_few_rows(c, "eval_per_device_batch_size")


def uneven_context(c: Config, shards: int) -> Iterator[str]:
    """Refuses rows whose tokens do not divide into so many shards."""
    if c.max_target_length % shards:
        yield (
            f"ici_context_parallelism and dcn_context_parallelism make {shards} shards, which do "
            f"not divide max_target_length={c.max_target_length}"
        )


def uneven_experts(experts: int, shards: int) -> Iterator[str]:
    """Refuses a mixture whose experts do not divide into so many shards."""
    if experts > 1 and experts % shards:
        yield (
            f"ici_expert_parallelism and dcn_expert_parallelism make {shards} shards, which do not "
            f"divide num_experts={experts}; lower them, and give the other devices to "
            "ici_fsdp_parallelism"
        )


def _too_few_rows(c: Config, key: str) -> Iterator[str]:
    sharing = [*_sizes(c, "context").values(), *_sizes(c, "tensor").values()]
    devices, rows = math.prod(sharing), getattr(c, key)  # Those that work on the same rows.
    if -1 not in sharing and rows * devices < 1 - 1e-9:
        yield (
            f"{key}={rows:g} is less than a row for each data and fsdp shard, so the rows do not "
            f"divide among them; use a multiple of {1 / devices:g}, or raise "
            "ici_context_parallelism or ici_tensor_parallelism"
        )


def _sizes(c: Config, part: str) -> dict[str, int]:
    """Returns the *_parallelism keys of a network, such as "ici", or of an axis."""
    keys = (key for key in Config.model_fields if key.endswith("_parallelism"))
    return {
        key: getattr(c, key)
        for key in keys
        if part in key.removesuffix("_parallelism").split("_", 1)
    }
