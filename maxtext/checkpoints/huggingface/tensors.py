"""Maps each of our weights to the name, shape and slice of the tensor that transformers stores."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping

from maxtext.checkpoints.huggingface.quantized import MXFP4
from maxtext.checkpoints.huggingface.ranges import Readable
from maxtext.errors import UserError
from maxtext.models.family import HuggingFaceFormat, Stored
from maxtext.models.weights import Role, Weight

_EXPERT = "{expert}"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One layer's weight, as transformers stores it.

    Its matrices are flattened to two axes, while our kernels keep an axis for the heads.

    Attributes:
      stored: as the format describes it, with the layer's number in its name.
      weight: our declaration of it.
    """

    stored: Stored
    weight: Weight

    @property
    def is_per_expert(self) -> bool:
        """Whether each expert has a tensor of its own."""
        return _EXPERT in self.stored.name

    @property
    def experts(self) -> int:
        """If not 0, our first axis is so many experts, which are read and written one at a time."""
        return self.weight.shape[0] if self.is_per_expert or self.weight.role is Role.EXPERTS else 0

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """For each stored axis, the axes of ours that are flattened into it. `experts` has none."""
        weight, axes = self.weight, list(range(bool(self.experts), len(self.weight.shape)))
        if inputs := 1 if weight.role is Role.EXPERTS else weight.inputs:
            ours = [axes[:inputs], axes[inputs:]]
            return ours if self.stored.inputs_first else ours[::-1]
        if weight.role in (Role.EMBEDDING, Role.POSITIONS) or weight.axes[0] == "expert":
            return [[axis] for axis in axes]
        return [[axis] for axis in reversed(axes)] if weight.role is Role.FILTER else [axes]

    @property
    def order(self) -> list[int]:
        """Our axes in the stored order."""
        return [axis for group in self.groups for axis in group]

    @property
    def shape(self) -> list[int]:
        """The shape of each of its tensors in the files, with any other parts."""
        sizes = [
            math.prod(self.weight.shape[axis] for axis in group) * self._parts_along(group)
            for group in self.groups
        ]
        return [self.experts, *sizes] if self.experts and not self.is_per_expert else sizes

    @property
    def names(self) -> list[str]:
        """The names of its tensors in the files."""
        return list(map(self.name_of, range(self.experts if self.is_per_expert else 1)))

    def name_of(self, expert: int) -> str:
        """Returns the name of the tensor that holds an expert's part. Any does if it has none."""
        return self.stored.name.replace(_EXPERT, str(expert))

    def index(self, block: tuple[range, ...]) -> tuple[slice, ...]:
        """Returns where a block of ours lies, as a slice for each of `groups`.

        Only the first axis of a group can be cut there, so this takes the others whole.
        """
        shape, slices = self.weight.shape, []
        for group in self.groups:
            inner, parts = math.prod(shape[axis] for axis in group[1:]), self._parts_along(group)
            start, stop = block[group[0]].start * inner, block[group[0]].stop * inner
            part = self.stored.part if parts > 1 else 0
            if self.stored.interleaved:
                slices.append(slice(start * parts + part, stop * parts, parts))
            else:
                before = part * shape[group[0]] * inner
                slices.append(slice(before + start, before + stop))
        return tuple(slices)

    def _parts_along(self, group: list[int]) -> int:
        has_the_outputs = group[-1] == len(self.weight.shape) - 1
        return self.stored.parts if has_the_outputs else 1


def exported(layout: HuggingFaceFormat, name: str, layer: int | None, weight: Weight) -> Tensor:
    """Returns how an export stores the weight with this name, in a layer or outside the blocks."""
    return Tensor(choices(layout, name, layer)[0], weight)


class Finder:
    """Finds our weights among a model's tensors, in whichever of a format's layouts they are."""

    def __init__(self, layout: HuggingFaceFormat, tensors: Mapping[str, Readable]) -> None:
        self._layout, self._tensors, self._prefixes = layout, tensors, prefixes(layout, tensors)

    def find(self, name: str, layer: int | None, weight: Weight) -> Tensor:
        """Returns the first of a weight's layouts that the files have, or else the first of all."""
        places = [
            Tensor(dataclasses.replace(stored, name=renamed(stored.name, self._prefixes)), weight)
            for stored in choices(self._layout, name, layer)
        ]
        found = next((own for own in places if own.name_of(0) in self._tensors), places[0])
        if (there := self._tensors.get(found.name_of(0))) and there.dtype == MXFP4:
            return Tensor(dataclasses.replace(found.stored, inputs_first=False), weight)
        return found


def prefixes(layout: HuggingFaceFormat, names: Collection[str]) -> dict[str, str]:
    """Returns which of `other_prefixes` these tensors have in place of each usual one.

    It is the longest that any of them starts with, as "model.language_model." starts with "model.".
    """
    chosen = {}
    for usual, others in layout.other_prefixes.items():
        used = (own for own in [usual, *others] if any(name.startswith(own) for name in names))
        chosen[usual] = max(used, key=len, default=usual)
    return chosen


def renamed(name: str, chosen: Mapping[str, str]) -> str:
    """Returns a tensor's name in files that have these `prefixes`."""
    usual = next((prefix for prefix in chosen if name.startswith(prefix)), None)
    return name if usual is None else chosen[usual] + name.removeprefix(usual)


def usual_name(layout: HuggingFaceFormat, name: str) -> str:
    """Returns the name in an export of a weight outside the blocks; empty if there is none."""
    return choices(layout, name, None)[0].name if name in layout.tensors else ""


def choices(layout: HuggingFaceFormat, name: str, layer: int | None) -> list[Stored]:
    """Returns every way in which the format may store a weight. An export takes the first."""
    if name not in layout.tensors:
        raise UserError(
            f"{name} is a weight of this run, and {layout.class_name} has no such tensor; remove "
            "your model keys"
        )
    listed = layout.tensors[name]
    layouts = [listed] if isinstance(listed, str | Stored) else listed
    return [
        dataclasses.replace(own, name=own.name.replace("{layer}", str(layer)))
        for own in (Stored(x) if isinstance(x, str) else x for x in layouts)
    ]
