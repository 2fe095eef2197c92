"""QLoRA's frozen matrices: stored in 8 or 4 bits, and widened only while they are multiplied.

The rounding is Qwix's, which MaxText uses. Each output has one scale, or one for each tile of the
last input axis, which puts its largest weight at the end of the type's range. int8 is stored as it
is. nf4 is stored as uint8: neighbours on the last input axis share a byte, the first in its low
half.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from maxtext.errors import UserError
from maxtext.models.layers.stored import StoredExperts, StoredMatrix
from maxtext.models.weights import LAYER_AXIS, Role, Weight
from maxtext.parallel.matmul import LayerOfStack, on_single_cpu

SCALE = "_scale"  # Added to a matrix's name, it names the scales.
# NormalFloat's 16 values, from appendix E of Dettmers et al., "QLoRA" (2023).
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_INT8_BOUND = 127.5  # So that 127 stands for as wide a range as any other value does.


@struct.dataclass
class Quantized:
    """One layer's matrix.

    Attributes:
      values: as the module's docstring says. Like the scales, they may still lie in their stack.
      scales: float32, shaped like the matrix, with the tiles in place of its last input axis, and
        with length 1 on any other input axis.
      axis: the last input axis.
    """

    values: Any
    scales: Any
    axis: int = struct.field(pytree_node=False)

    def widened(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        """Returns the matrix that the values stand for."""
        values, axis = _of_layer(self.values), self.axis
        scales = _of_layer(self.scales)
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        if values.dtype == jnp.uint8:
            shifts = jnp.array([0, 4], jnp.uint8).reshape(2, *[1] * len(after))
            values = _nf4_values(jnp.expand_dims(values, axis + 1) >> shifts)
        tiles = values.reshape(*before, scales.shape[axis], -1, *after).astype(jnp.float32)
        matrix = tiles * jnp.expand_dims(scales, axis + 1)
        return matrix.reshape(*before, -1, *after).astype(dtype)

    def product(self, multiply: Callable[..., jax.Array], x: jax.Array, *others: Any) -> jax.Array:
        """Returns `multiply(x, matrix, *others)`. The backward pass widens the matrix again."""
        shape, dtype = x.shape, x.dtype

        def forward(x: jax.Array, own: Quantized, others: Any) -> Any:
            return multiply(x, own._after(x).widened(dtype), *others), (own, others)

        def backward(saved: Any, d_y: jax.Array) -> Any:
            matrix = saved[0]._after(d_y).widened(dtype)
            # The product is linear, so its gradient is the same at any x.
            _, pull = jax.vjp(lambda x: multiply(x, matrix, *saved[1]), jnp.zeros(shape, dtype))
            return *pull(d_y), None, None

        product = jax.custom_vjp(lambda *operands: forward(*operands)[0])
        product.defvjp(forward, backward)
        return product(x, self, others)

    def _after(self, x: jax.Array) -> "Quantized":
        """Returns the same matrix with a data dependency on x, to delay widening it.

        Otherwise XLA widens all layers of an unscanned model at once, and keeps them for both
        passes.
        """
        values, scales = _of_layer(self.values), _of_layer(self.scales)
        if on_single_cpu():  # It drops barriers before it schedules. This adds 0 unless x is NaN.
            return Quantized(values + jnp.isnan(x.ravel()[0]), scales, self.axis)
        values, scales, _ = jax.lax.optimization_barrier((values, scales, x))
        return Quantized(values, scales, self.axis)

    def for_shards(self, shards: int) -> "Quantized":
        """Returns the matrix, prepared for its input axis to be split into `shards` parts.

        Scales are repeated as needed, so that no scale's tile of inputs spans two shards.
        """
        if jax.sharding.get_abstract_mesh().size == 1:
            return self
        values, scales = _of_layer(self.values), _of_layer(self.scales)
        if values.shape[self.axis] % shards:
            raise UserError(
                f"lora.lora_weight_qtype=nf4 keeps two inputs in a byte, so {shards} devices "
                f"cannot split a matrix with {2 * values.shape[self.axis]}; take int8"
            )
        copies = shards // math.gcd(shards, scales.shape[self.axis])
        return Quantized(values, jnp.repeat(scales, copies, self.axis), self.axis)


def input_axes(weight: Weight) -> range:
    """Returns the axes of one layer's matrix, or of its experts' matrices, that are contracted."""
    return range(1, 2) if weight.role is Role.EXPERTS else range(weight.inputs)


def declare(weight: Weight, qtype: str, tile: int) -> tuple[Weight, Weight]:
    """Returns the declarations of a matrix's values and of its scales. A `tile` of 0 is none.

    Raises:
      UserError: if its inputs cannot be cut into such tiles, or into pairs for nf4.
    """
    *others, axis = input_axes(weight)
    inputs = weight.shape[axis]
    if inputs % (tile or 1):
        raise UserError(
            f"lora.lora_tile_size={tile} does not divide the {inputs} inputs of a matrix of shape "
            f"{list(weight.shape)}. It must divide the model's width, its MLP's and the size of a "
            f"head: try {math.gcd(tile, inputs)}"
        )
    if qtype == "nf4" and inputs % 2:
        raise UserError(
            f"lora.lora_weight_qtype=nf4 keeps two inputs in a byte, and a matrix of shape "
            f"{list(weight.shape)} has {inputs}; take int8"
        )

    def changed(lengths: dict[int, int], **fields: Any) -> Weight:
        shape = tuple(lengths.get(i, length) for i, length in enumerate(weight.shape))
        return dataclasses.replace(weight, shape=shape, **fields)

    is_packed = qtype == "nf4"
    values = changed({axis: inputs // (1 + is_packed)}, dtype="uint8" if is_packed else "int8")
    tiles = dict.fromkeys(others, 1) | {axis: inputs // (tile or inputs)}
    return values, changed(tiles, role=Role.SCALE, dtype="float32")


def quantize(matrix: jax.Array, weight: Weight, qtype: str, tile: int) -> tuple[Any, Any]:
    """Returns the values and the scales of the float matrix that `weight` declares."""
    one_layer = functools.partial(_quantize_layer, input_axes(weight), qtype, tile)
    return (jax.vmap(one_layer, LAYER_AXIS, LAYER_AXIS) if weight.layers else one_layer)(matrix)


def _quantize_layer(inputs: range, qtype: str, tile: int, matrix: jax.Array) -> tuple[Any, Any]:
    *others, axis = inputs
    before, after = matrix.shape[:axis], matrix.shape[axis + 1 :]
    tiles = matrix.reshape(*before, -1, tile or matrix.shape[axis], *after).astype(jnp.float32)
    largest = jnp.abs(tiles).max((*others, axis + 1), keepdims=True)
    scales = jnp.where(largest > 0, largest * (1 / _INT8_BOUND if qtype == "int8" else 1), 1)
    # Behind the barrier XLA cannot turn the division into a product, which would round otherwise.
    tiles /= jax.lax.optimization_barrier(scales)
    if qtype == "int8":
        values = jnp.clip(jnp.round(tiles), -128, 127).astype(jnp.int8).reshape(matrix.shape)
    else:
        codes = sum((tiles > (a + b) / 2).astype(jnp.uint8) for a, b in itertools.pairwise(NF4))
        low, high = jnp.unstack(jnp.reshape(codes, (*before, -1, 2, *after)), axis=axis + 1)
        values = low | high << 4
    return values, scales.squeeze(axis + 1)


def _nf4_values(codes: jax.Array) -> jax.Array:
    """Looks up the low four bits of each code, by halving the table once for each bit.

    A gather is not vectorised. The first choice is made with a mask, as `where` would broadcast
    each constant, which a scan then makes outside its loop, as a whole matrix.
    """
    table, mask = np.array(NF4, np.float32).view(np.uint32), -(codes & 1).astype(jnp.uint32)
    choices = [mask & (low ^ high) ^ low for low, high in table.reshape(-1, 2)]
    for bit in 2, 4, 8:
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [jnp.where(codes & bit != 0, high, low) for low, high in pairs]
    return jax.lax.bitcast_convert_type(choices[0], jnp.float32)


def _of_layer(x: Any) -> jax.Array:
    if isinstance(x, LayerOfStack):
        return jax.lax.dynamic_index_in_dim(x.stack, x.number, LAYER_AXIS, keepdims=False)
    return x.kernel() if isinstance(x, StoredMatrix | StoredExperts) else x
