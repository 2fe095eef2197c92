"""Rules for DiLoCo, and for its streaming form."""

from collections.abc import Iterator

from maxtext.configs.rules import mesh
from maxtext.configs.scale_keys import Diloco
from maxtext.configs.schema import Config

_OF_STREAMING = (
    *("num_diloco_fragments", "use_sequential_layers"),
    *("num_communication_overlapping_steps", "communication_overlapping_alpha"),
)


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses replicas that would not be DiLoCo's, and fragments that cannot be made."""
    has_replicas = mesh.least_size(c, "diloco") > 1 or mesh.is_open(c, "diloco")
    if has_replicas and not c.enable_diloco:
        yield (
            "ici_diloco_parallelism and dcn_diloco_parallelism need enable_diloco=True; for "
            "replicas that meet at every step, set ici_data_parallelism or dcn_data_parallelism"
        )
    if c.enable_streaming_diloco and not c.enable_diloco:
        yield "enable_streaming_diloco=True needs enable_diloco=True"
    if c.enable_streaming_diloco and not c.num_diloco_fragments:
        yield "enable_streaming_diloco=True needs num_diloco_fragments, of 2 or more"
    elif c.enable_streaming_diloco:
        yield from _obstacles_to_streaming(c)


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses early stopping that would count evaluations of the same weights."""
    if c.enable_diloco and c.early_stopping_patience and 0 < c.eval_interval < interval(c):
        yield (
            f"early_stopping_patience={c.early_stopping_patience} would count evaluations of the "
            f"same weights, as diloco_sync_period moves them only every {interval(c)} steps; set "
            f"eval_interval={interval(c)} or more"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys of DiLoCo, or of its streaming form, where that is off."""
    if not c.enable_diloco:
        return dict.fromkeys(Diloco.model_fields, "enable_diloco is off")
    if not c.enable_streaming_diloco:
        return dict.fromkeys(_OF_STREAMING, "enable_streaming_diloco is off")
    return {}


def fragments(c: Config) -> int:
    """Returns the number of parts of the weights that are combined in turn."""
    return (c.enable_streaming_diloco and c.num_diloco_fragments) or 1


def interval(c: Config) -> int:
    """Returns the steps from one fragment's outer update to the next one's."""
    return max(1, round(c.diloco_sync_period / fragments(c)))


def _obstacles_to_streaming(c: Config) -> Iterator[str]:
    period = fragments(c) * interval(c)
    if c.num_communication_overlapping_steps >= period:
        yield (
            f"num_communication_overlapping_steps={c.num_communication_overlapping_steps} is not "
            f"less than the {period} steps after which a fragment is combined again; lower it, or "
            "raise diloco_sync_period"
        )
