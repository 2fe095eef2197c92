"""Rules for a pipeline: which layers it takes, and how they divide among its stages."""

from collections.abc import Iterator
from typing import NamedTuple

from maxtext.configs.rules import mesh, model
from maxtext.configs.scale_keys import Pipelining
from maxtext.configs.schema import Config
from maxtext.errors import UserError, collected
from maxtext.models import families


class Division(NamedTuple):
    """How a model's layers are divided among a pipeline's stages.

    Attributes:
      group: The index of the group of blocks that is pipelined, which is the largest.
      repeats: How many times a microbatch passes through all the stages.
      cycles: How many of the group's cycles a stage runs in each of those passes.
    """

    group: int
    repeats: int
    cycles: int


def obstacles_to_a_model(c: Config) -> Iterator[str]:
    """Refuses counts that do not divide. Where a -1 leaves the stages open, the run checks them."""
    stages, obstacles = mesh.least_size(c, "pipeline"), list[str]()
    if stages > 1 and c.pipeline_parallel_layers and not mesh.is_open(c, "pipeline"):
        yield from uneven_microbatches(c, stages)
        if not any(model.obstacles_to_a_model(c)):
            with collected(obstacles):
                divide(c, stages)
    yield from obstacles


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the pipeline's keys, if there is none."""
    if not c.pipeline_parallel_layers:
        others = Pipelining.model_fields.keys() - {"pipeline_parallel_layers"}
        return dict.fromkeys(sorted(others), "pipeline_parallel_layers is 0")
    if mesh.least_size(c, "pipeline") > 1 or mesh.is_open(c, "pipeline"):
        return {}
    reason = "ici_pipeline_parallelism and dcn_pipeline_parallelism are 1"
    return dict.fromkeys(Pipelining.model_fields, reason)


def uneven_microbatches(c: Config, stages: int) -> Iterator[str]:
    """Refuses microbatches that are not a multiple of the stages."""
    if (count := c.num_pipeline_microbatches) > 0 and count % stages:
        nearest = either(_multiples_around(count, stages))
        yield (
            f"num_pipeline_microbatches={count} is not a multiple of the {stages} stages; take "
            f"{nearest}"
        )


def divide(c: Config, stages: int) -> Division:
    """Returns the division among so many stages, or raises UserError with counts that divide."""
    groups = families.get(c.decoder_block).decoder(c).groups
    group = max(groups, key=lambda own: own.layers * own.is_stacked)
    cycle, available = len(group.cycle), group.layers * group.is_stacked
    layers = c.pipeline_parallel_layers if c.pipeline_parallel_layers > 0 else available
    each = cycle if c.num_layers_per_pipeline_stage == 1 else c.num_layers_per_pipeline_stage
    of_stages = f"the {stages} stages of ici_pipeline_parallelism and dcn_pipeline_parallelism"
    of_model = f"{available} repeating layers" + (f", in cycles of {cycle}" if cycle > 1 else "")
    of_model += f" (base_num_decoder_layers={c.base_num_decoder_layers})"
    if available < stages * cycle:
        raise UserError(
            f"the model has {of_model}, which are too few for {of_stages}; take at most "
            f"{max(1, available // cycle)}, or set pipeline_parallel_layers=0"
        )
    if layers > available or layers % (stages * cycle):
        counts = _multiples_around(min(layers, available), stages * cycle)
        fix = f"set pipeline_parallel_layers={either([n for n in counts if n <= available])}"
        if layers <= available and layers % cycle == 0:
            fix += f", or take {either(divisors_around(stages, layers // cycle))} stages"
        raise UserError(
            f"pipeline_parallel_layers={c.pipeline_parallel_layers} does not divide among "
            f"{of_stages}, as the model has {of_model}; {fix}"
        )
    share, repeats = layers // stages, c.num_pipeline_repeats
    if each % cycle or share % each or repeats not in (-1, share // each):
        wanted = share / repeats if repeats > 0 else each
        fixes = [
            f"num_layers_per_pipeline_stage={n * cycle} num_pipeline_repeats={share // (n * cycle)}"
            for n in divisors_around(wanted / cycle, share // cycle)
        ]
        raise UserError(
            f"num_layers_per_pipeline_stage={c.num_layers_per_pipeline_stage} and "
            f"num_pipeline_repeats={repeats} do not make the {share} layers that each of the "
            f"{stages} stages has, of {of_model}; set {', or '.join(fixes)}"
        )
    return Division(groups.index(group), share // each, each // cycle)


def _multiples_around(wanted: int, of: int) -> list[int]:
    """Returns the nearest positive multiples below and above a number."""
    return sorted({wanted // of * of, -(-wanted // of) * of} - {0})


def divisors_around(wanted: float, of: int) -> list[int]:
    """Returns the nearest divisors below and above a number."""
    divisors = [n for n in range(1, of + 1) if of % n == 0]
    below, above = [n for n in divisors if n <= wanted], [n for n in divisors if n >= wanted]
    return sorted({*below[-1:], *above[:1]})


def either(counts: list[int]) -> str:
    """Returns the counts as a choice, for a message."""
    return " or ".join(map(str, counts))
