"""The declaration of a weight: its shape, logical axes, role and initial distribution."""

import dataclasses
import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from maxtext.parallel import axes

LAYER_AXIS = 1  # The axis along which a scan stacks the layers, as in MaxText's checkpoints.

Tree = dict[str, Any]  # Nested dicts, with an array or a `Weight` at each leaf.


class Role(enum.Enum):
    """What a weight is for. Code such as LoRA and Muon selects weights by role, not by name."""

    MATRIX = enum.auto()  # The kernel of a dense layer inside a block.
    EXPERTS = enum.auto()  # A kernel for each expert of a mixture: [experts, inputs, outputs].
    ROUTER = enum.auto()  # The kernel that scores the experts.
    BALANCE = enum.auto()  # A bias that evens out the experts' load.
    EMBEDDING = enum.auto()  # The table of tokens, which is also the head if that is tied.
    POSITIONS = enum.auto()  # A learned table of positions.
    HEAD = enum.auto()  # The kernel that makes the logits.
    FILTER = enum.auto()  # The kernel of a depthwise convolution: [taps, 1, channels].
    NORM = enum.auto()
    BIAS = enum.auto()
    ADAPTER = enum.auto()  # Either of LoRA's two matrices.
    SCALE = enum.auto()  # The scales of a matrix that QLoRA keeps quantised.
    OTHER = enum.auto()  # A weight of a user's layer. Nothing adapts or quantises it.


@dataclasses.dataclass(frozen=True)
class Weight:
    """Declares a parameter of a layer, as in `nnx.Param(Weight((width,), ("embed",), mean=1.0))`.

    A layer never makes arrays. The trainer creates or loads them already sharded, and puts them in
    place of the declarations, so that `self.scale[...]` is an array when the layer is called.

    Attributes:
      shape: The shape, in one block.
      axes: A logical name for each dimension, which decides how it is sharded. `"embed"` is the
        model's width, and is split by FSDP. `"mlp"` and `"heads"` are split by tensor parallelism.
        None is never split.
      role: What it is for.
      inputs: how many leading dimensions a matmul contracts. The rest are its outputs.
      mean: The mean of the initial values.
      std: Their standard deviation. They are normal.
      truncated: cut that normal at two deviations, and scale it back to `std`.
      layers: if not 0, so many layers' weights are stacked at LAYER_AXIS.
      layer_axis: the logical name of that dimension.
      zero_layers: those of the stacked layers, counted from 0, whose initial values are zero.
      dtype: if not empty, that of the array, whatever the model's other weights have.
      keeps_float32: it is small and needs the digits, so it is float32 in any model and export.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Role = Role.OTHER
    inputs: int = 0
    mean: float = 0.0
    std: float = 0.0
    truncated: bool = False
    layers: int = 0
    layer_axis: str | None = None
    zero_layers: tuple[int, ...] = ()
    dtype: str = ""
    keeps_float32: bool = False

    @property
    def parameter_count(self) -> int:
        """The number of its elements, over all of its stacked layers."""
        return math.prod(self.shape) * (self.layers or 1)

    @property
    def is_of_experts(self) -> bool:
        """Whether it is a kernel, scale or adapter of experts: [experts, inputs, outputs]."""
        return self.role in (Role.EXPERTS, Role.SCALE, Role.ADAPTER) and self.axes[0] == "expert"

    def stacked(self, layers: int, axis: str | None = None) -> "Weight":
        """Returns the declaration of this weight in a scan over so many layers."""
        return dataclasses.replace(self, layers=layers, layer_axis=axis)

    def abstract(self, dtype: str, mesh: Mesh | AbstractMesh) -> jax.ShapeDtypeStruct:
        """Returns the shape, dtype and sharding of the array, with its layer axis if it has one."""
        shape, names = self.shape, self.axes
        if self.layers:
            shape = with_layer_axis(shape, self.layers)
            names = with_layer_axis(names, self.layer_axis)
        sharding = NamedSharding(mesh, axes.spec(shape, names))
        dtype = "float32" if self.keeps_float32 else dtype
        return jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype or dtype), sharding=sharding)


def with_layer_axis(values: tuple, entry: Any) -> tuple:
    """Returns one layer's shape or partition spec with an entry inserted for the layer axis."""
    return (*values[:LAYER_AXIS], entry, *values[LAYER_AXIS:])


def without_layer_axis(values: tuple) -> tuple:
    """Returns a scanned weight's shape, index or partition spec as that of one layer."""
    return values[:LAYER_AXIS] + values[LAYER_AXIS + 1 :]
