"""Matrices as decoding holds them, and the products with them.

A stored matrix refers to one layer of a stacked array, which may be int8 or be rearranged for the
C++. A product reads that layer in place, as a copy would cost as much as the product itself.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import struct

from maxtext.models.weights import LAYER_AXIS
from maxtext.parallel import matmul
from maxtext_kernels import cpu_decode, grouped


class Order(enum.Enum):
    """The memory layout of a `StoredMatrix`'s values."""

    SINGLE = enum.auto()  # One layer's kernel.
    SCANNED = enum.auto()  # Kernels that are stacked at LAYER_AXIS, as training has them.
    LAYERS_FIRST = enum.auto()  # Kernels that are stacked at axis 0.
    PANELS = enum.auto()  # See `cpu_decode.Layout`. They are for the C++.
    TABLE = enum.auto()  # An embedding, [outputs, inputs].


@struct.dataclass
class StoredMatrix:
    """One layer's matrix within a stacked array. It takes an array's place in an `nnx.Param`.

    Attributes:
      values: float32, bfloat16 or int8.
      scales: for int8 values, float32 [layers, *outputs]: the weight that 1 stands for.
      layer: which of the stack's layers this is.
      inputs: the dimensions that a product contracts.
      outputs: the others.
      order: of the values.
    """

    values: jax.Array
    scales: jax.Array | None
    layer: Any
    inputs: tuple[int, ...] = struct.field(pytree_node=False)
    outputs: tuple[int, ...] = struct.field(pytree_node=False)
    order: Order = struct.field(pytree_node=False)

    def rows(self, ids: jax.Array) -> jax.Array:
        """Returns the rows of an embedding at these ids."""
        rows = self.values[ids]
        return rows if self.scales is None else rows * self.scales[0, ids][..., None]

    def kernel(self) -> jax.Array:
        """Returns the layer's weights, [*inputs, *outputs]. That may copy them."""
        return self._scaled(self._unscaled_kernel())

    def _unscaled_kernel(self) -> jax.Array:
        if self.order in (Order.SINGLE, Order.TABLE):
            return self.values.T if self.order is Order.TABLE else self.values
        axis = LAYER_AXIS if self.order is Order.SCANNED else 0
        values = jax.lax.dynamic_index_in_dim(self.values, self._index, axis, keepdims=False)
        if self.order is not Order.PANELS:
            return values
        padded = values.swapaxes(0, 1).reshape(math.prod(self.inputs), -1)
        return padded[:, : math.prod(self.outputs)].reshape(*self.inputs, *self.outputs)

    def _scaled(self, y: jax.Array) -> jax.Array:
        if self.scales is None:
            return y
        return y * jax.lax.dynamic_index_in_dim(self.scales, self._index, keepdims=False)

    @property
    def _index(self) -> Any:
        return 0 if self.layer is None else self.layer

    def _for_cpu(self) -> cpu_decode.Stack:
        values, layout = self.values, cpu_decode.Layout.KERNEL
        if self.order is Order.SINGLE:
            values = values.reshape(math.prod(self.inputs), 1, -1)
        elif self.order is Order.TABLE:
            values, layout = values[None], cpu_decode.Layout.TABLE
        elif self.order is not Order.SCANNED:  # The C++ cannot read LAYERS_FIRST.
            layout = {Order.PANELS: cpu_decode.Layout.PANELS}[self.order]
        return cpu_decode.Stack(values, layout, math.prod(self.outputs))


@struct.dataclass
class StoredExperts:
    """A matrix for each expert, which stands in an `nnx.Param` as a `StoredMatrix` does.

    Attributes:
      values: [experts, inputs, outputs], with layers at LAYER_AXIS if the model is scanned. They
        are float32, bfloat16 or int8.
      scales: for int8 values, float32, shaped like them with one input.
      layer: which of the stack's layers this is.
    """

    values: Any
    scales: Any
    layer: Any

    def logical_axes(self, inputs: str | None, outputs: str | None) -> "StoredExperts":
        """Returns the same tree, with each array's logical axes as a partition spec."""
        leading = ("expert", None)[: self.values.ndim - 2]
        return StoredExperts(
            jax.P(*leading, inputs, outputs),
            None if self.scales is None else jax.P(*leading, None, outputs),
            None if self.layer is None else jax.P(),
        )

    def kernel(self) -> jax.Array:
        """Returns the layer's weights, [experts, inputs, outputs]. That may copy them."""
        values = self._of_layer(self.values)
        return values if self.scales is None else values * self._of_layer(self.scales)

    def product(self, rows: jax.Array, sizes: jax.Array, experts: jax.Array) -> jax.Array:
        """Returns each row times its expert's matrix. Only experts that have rows are read."""
        y = grouped.stored_matmul(rows, self._layer(self.values), sizes)
        if self.scales is not None:
            scales, number = self._layer(self.scales)
            y *= scales.at[experts, number, 0].get(mode="clip")
        return y.astype(rows.dtype)

    def _layer(self, x: jax.Array) -> grouped.Layer:
        return grouped.Layer(x[:, None], 0) if self.layer is None else grouped.Layer(x, self.layer)

    def _of_layer(self, x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(*self._layer(x), LAYER_AXIS, keepdims=False)


def products(x: jax.Array, matrices: Sequence[StoredMatrix], dtype: Any) -> list[jax.Array]:
    """Returns x [..., *inputs] times each matrix of one layer, [..., *outputs] in `dtype`."""
    first = matrices[0]
    if matmul.on_single_cpu():
        rows = x.reshape(-1, math.prod(first.inputs))
        flat = cpu_decode.products(rows, [matrix._for_cpu() for matrix in matrices], first._index)
        leading = x.shape[: -len(first.inputs)]
        ys = [y.reshape(*leading, *m.outputs) for y, m in zip(flat, matrices, strict=True)]
    else:
        dimensions = matmul.dimensions(x, len(first.inputs))
        kernels = (matrix._unscaled_kernel().astype(x.dtype) for matrix in matrices)
        ys = [jax.lax.dot_general(x, w, dimensions, preferred_element_type=dtype) for w in kernels]
    return [matrix._scaled(y).astype(dtype) for y, matrix in zip(ys, matrices, strict=True)]
