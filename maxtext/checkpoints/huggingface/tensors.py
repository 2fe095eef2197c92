"""Where each of our weights lies among transformers' tensors."""

import dataclasses
import math

from maxtext.errors import UserError
from maxtext.models.family import HuggingFaceFormat
from maxtext.models.weights import Role, Weight


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One layer's weight, as transformers stores it.

    Its matrices are [outputs, inputs], each flattened, while our kernels have the inputs first.

    Attributes:
      name: in the safetensors files.
      groups: for each of its axes, the axes of ours that are flattened into it.
      our_shape: the shape of that weight.
    """

    name: str
    groups: list[list[int]]
    our_shape: tuple[int, ...]

    @property
    def shape(self) -> list[int]:
        """Its shape in the files."""
        return [math.prod(self.our_shape[axis] for axis in group) for group in self.groups]

    @property
    def order(self) -> list[int]:
        """The transposition that takes our axes to its order."""
        return [axis for group in self.groups for axis in group]


def tensor(layout: HuggingFaceFormat, name: str, layer: int | None, weight: Weight) -> Tensor:
    """Returns the tensor of the weight with this name, in that layer or outside the blocks."""
    if name not in layout.tensors:
        raise UserError(
            f"{name} is a weight of this run, and {layout.class_name} has no such tensor; remove "
            "your model keys"
        )
    axes = list(range(len(weight.shape)))
    if weight.inputs:
        groups = [axes[weight.inputs :], axes[: weight.inputs]]
    elif weight.role in (Role.EMBEDDING, Role.POSITIONS):
        groups = [[0], [1]]
    else:
        groups = [axes]
    return Tensor(layout.tensors[name].format(layer=layer), groups, weight.shape)
