"""Models in which only some layers have a window: which those are, and how they are scanned."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Final

from maxtext.errors import UserError, shorten
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig, Group
from maxtext.models.family import Settings, require_one_of, require_sizes
from maxtext.models.layers.attention import AttentionConfig

LOCAL: Final = "sliding_attention"
GLOBAL: Final = "full_attention"
# Of a cycle that `groups` finds. It decides parameter names, so it never changes.
_LONGEST_CYCLE = 16


@dataclasses.dataclass(frozen=True)
class LocalAttentionConfig(AttentionConfig):
    """A layer with a sliding window, in a model that also has global layers.

    MaxText discounts the FLOPs of the tokens outside a window only in such models, and so do we.
    """

    def multiply_adds(self, width: int, length: int) -> float:
        unseen = max(0, length - self.window) ** 2 / length
        return super().multiply_adds(width, length) - unseen * self.heads * self.head_size


def every(period: int, layers: int, other: str = LOCAL) -> list[str]:
    """Returns layer types in which the last of every `period` is global, and the rest `other`."""
    return [other if (layer + 1) % period else GLOBAL for layer in range(layers)]


def require_types(a: Architecture, other: str = LOCAL) -> None:
    """Raises UserError unless each of layer_types is global, or `other`."""
    if unknown := set(a.layer_types) - {GLOBAL, other}:
        raise UserError(
            f"layer_types has {unknown.pop()}, and decoder_block={a.decoder_block} takes only "
            f"{other} and {GLOBAL}"
        )


def blocks_by_type(a: Architecture, block: BlockConfig, **local: Any) -> dict[str, BlockConfig]:
    """Returns the block for each layer type. `local` changes more of a windowed one's attention."""
    require_types(a)
    if a.attention_type != "global":
        raise UserError(
            f"attention_type={a.attention_type} is for a window on every layer, and here only "
            "some layers have one; remove attention_type"
        )
    if not a.sliding_window_size and LOCAL in (a.layer_types or [LOCAL]):
        cause = "layer_types" if a.layer_types else f"decoder_block={a.decoder_block}"
        raise UserError(f"{cause} has layers with a window; give a sliding_window_size above 0")
    assert isinstance(block.mixer, AttentionConfig)
    mixers = {
        LOCAL: LocalAttentionConfig(**vars(block.mixer) | local),
        GLOBAL: dataclasses.replace(block.mixer, window=0),
    }
    return {kind: dataclasses.replace(block, mixer=mixer) for kind, mixer in mixers.items()}


def groups(blocks: Sequence[BlockConfig]) -> tuple[Group, ...]:
    """Returns few groups that make up any sequence of blocks.

    Each takes the shortest cycle that covers most of the blocks that are left. The first is named
    "layers", and one that starts at block N "layers_from_N". Unscanned, block N is "layers_N".
    """
    found, start = [], 0
    while start < len(blocks):
        rest = tuple(blocks[start:])
        cycles = [(size, _repeats(rest, size)) for size in range(1, _LONGEST_CYCLE + 1)]
        repeated = [(size, repeats) for size, repeats in cycles if repeats > 1]
        size, repeats = max(repeated, key=lambda x: x[0] * x[1], default=(1, 1))
        name = f"layers_from_{start}" if start else "layers"
        found.append(Group(name, rest[:size], repeats, "layers", is_stacked=repeats > 1))
        start += size * repeats
    return tuple(found)


def _repeats(blocks: tuple[BlockConfig, ...], size: int) -> int:
    """Returns how often in a row the first `size` blocks occur."""
    count = 1
    while blocks[count * size : (count + 1) * size] == blocks[:size]:
        count += 1
    return count


def read_types(settings: Settings, usual: list[str], other: str = LOCAL) -> list[str]:
    """Returns the layer_types of a config.json, or else the usual ones for its other settings."""
    if not isinstance(kinds := settings.get("layer_types", usual), list):
        raise ValueError(f"layer_types={shorten(kinds)} must be a list")
    for kind in kinds:
        require_one_of("layer_types", kind, [GLOBAL, other])
    if len(kinds) != len(usual):
        raise ValueError(
            f"layer_types has {len(kinds)} entries, for num_hidden_layers={len(usual)}"
        )
    return kinds


def read_settings(settings: Settings, kinds: list[str], implied: list[str]) -> dict[str, Any]:
    """Returns the keys of the window. `implied` are the layer types that need no key."""
    if (size := settings.get("sliding_window")) is not None or LOCAL in kinds:
        require_sizes({"sliding_window": size}, "sliding_window")
    return {
        "attention_type": "global",
        "sliding_window_size": size if LOCAL in kinds else 0,
        "layer_types": [] if kinds == implied else kinds,
    }


def write_settings(a: Architecture, period: int, positions: int) -> Settings:
    """Returns the settings of the window. Without layer_types, one layer in `period` is global."""
    return {
        "layer_types": a.layer_types or every(period, a.layers),
        # transformers needs a size, even if no layer takes it.
        "sliding_window": a.sliding_window_size or positions,
    }
