"""Turns a model's parameters into the weights that decoding reads."""

import contextlib
import dataclasses
import functools
import math
import mmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.models.layers.stored import Order, StoredExperts, StoredMatrix
from maxtext.models.model import Model
from maxtext.models.params import EMBEDDING, HEAD, flatten, unflatten
from maxtext.models.weights import LAYER_AXIS, Role, Tree, Weight
from maxtext.parallel import matmul
from maxtext_kernels.cpu_decode import PANEL

_INT8_MAX = 127
_MATRICES = Role.MATRIX, Role.HEAD, Role.ADAPTER, Role.SCALE


class Weights(NamedTuple):
    """A model's weights as decoding reads them. It is a pytree of arrays."""

    params: Tree  # Each kernel, adapter and embedding is a `StoredMatrix` or `StoredExperts`.
    head: StoredMatrix


def prepare(model: Model, params: Tree, int8: bool, donate: bool) -> Weights:
    """Returns the weights for these parameters. See `Decoder.prepare`.

    Matrices are converted one at a time, so with `donate` only one ever exists twice.
    """
    config, leaves = model.config, flatten(params)
    is_scanned = model.stacking.is_scanned(leaves)
    declared = flatten(Model(dataclasses.replace(config, scan_layers=is_scanned)).weights)
    head_path = EMBEDDING if config.head.tied else HEAD

    def converted(array: jax.Array, weight: Weight, is_head: bool, donate: bool) -> StoredMatrix:
        matrix = _as_it_lies(array, weight)
        if not is_head and weight.role is not Role.MATRIX:
            return matrix  # A step reads little of these.
        dtype = jnp.dtype(config.head.dtype if is_head else config.dtype)
        if int8:
            matrix = _quantized(matrix)
        elif donate and dtype.itemsize < array.dtype.itemsize:
            matrix = dataclasses.replace(matrix, values=array.astype(dtype))
        if donate or int8:
            # Quantised training's products take a plain kernel.
            matrix = _laid_out(matrix, plain=bool(config.options.quantization) and not is_head)
        if donate and matrix.values is not array:
            jax.block_until_ready(matrix)
            array.delete()
        return matrix

    head, rounding = None, config.head.rounding
    if rounding == "bfloat16" and rounding not in (config.head.dtype, leaves[head_path].dtype.name):
        # The lookup of a token is not rounded, so the head needs a copy of its own.
        head = converted(leaves[head_path].astype(rounding), declared[head_path], True, True)
    for path, weight in declared.items():
        if weight.dtype:  # QLoRA's matrices stay as they are, and each step widens them.
            array = leaves[path]
            is_dense = not weight.is_of_experts
            leaves[path] = (
                _as_it_lies(array, weight) if is_dense else StoredExperts(array, None, None)
            )
        elif weight.is_of_experts:
            leaves[path] = _of_experts(leaves[path], weight, config.dtype, int8, donate)
        elif weight.role in (*_MATRICES, Role.EMBEDDING, Role.POSITIONS):
            is_head = path == head_path and head is None
            leaves[path] = converted(leaves[path], weight, is_head, donate)
    return Weights(unflatten(leaves), head or leaves[head_path])


def _of_experts(
    array: jax.Array, weight: Weight, dtype: str, int8: bool, donate: bool
) -> StoredExperts:
    """Returns the experts' weights. Each matrix is contiguous, so only its dtype may change."""
    values, scales = array, None
    if weight.role is Role.EXPERTS and int8:
        values, scales = _to_int8(array, (array.ndim - 2,))
    elif weight.role is Role.EXPERTS and donate and jnp.dtype(dtype).itemsize < array.itemsize:
        values = array.astype(dtype)
    if donate and values is not array:
        jax.block_until_ready(values)
        array.delete()
    return StoredExperts(values, scales, None)


def _as_it_lies(array: jax.Array, weight: Weight) -> StoredMatrix:
    """Wraps an array as a `StoredMatrix` in the layout that training gave it, with no copy."""
    if weight.role not in _MATRICES:
        return StoredMatrix(array, None, None, weight.shape[1:], weight.shape[:1], Order.TABLE)
    inputs, outputs = weight.shape[: weight.inputs], weight.shape[weight.inputs :]
    order = Order.SCANNED if weight.layers else Order.SINGLE
    return StoredMatrix(array, None, None, inputs, outputs, order)


@jax.jit
def _quantized(matrix: StoredMatrix) -> StoredMatrix:
    """Returns the matrix in int8, with a scale for each output that keeps its largest weight."""
    contracted: Any = range(len(matrix.inputs))
    if matrix.order is Order.TABLE:
        contracted = [1]
    elif matrix.order is Order.SCANNED:
        contracted = [axis + (axis >= LAYER_AXIS) for axis in contracted]
    values, scales = _to_int8(matrix.values, tuple(contracted))
    return dataclasses.replace(matrix, values=values, scales=scales.reshape(-1, *matrix.outputs))


@functools.partial(jax.jit, static_argnums=1)
def _to_int8(x: jax.Array, contracted: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    largest = jnp.abs(x).max(contracted, keepdims=True).astype(jnp.float32)
    scales = jnp.where(largest > 0, largest / _INT8_MAX, 1)
    return jnp.round(x / scales).astype(jnp.int8), scales


def _laid_out(matrix: StoredMatrix, plain: bool) -> StoredMatrix:
    """Returns the matrix with each layer in one piece, in the order in which a step reads it."""
    if not matmul.on_single_cpu() or plain:
        if matrix.order is not Order.SCANNED:
            return matrix
        values = _layers_first(matrix.values)
        return dataclasses.replace(matrix, values=values, order=Order.LAYERS_FIRST)
    source, order = np.asarray(matrix.values), Order.PANELS
    if matrix.order is Order.TABLE:
        target, order = _zeros_on_huge_pages(source.shape, source.dtype), Order.TABLE
        target[...] = source
    else:
        layers = np.moveaxis(source, LAYER_AXIS, 0) if matrix.order is Order.SCANNED else [source]
        inputs, outputs = math.prod(matrix.inputs), math.prod(matrix.outputs)
        shape = len(layers), math.ceil(outputs / PANEL), inputs, PANEL
        target = _zeros_on_huge_pages(shape, source.dtype)
        for kernel, panels in zip(layers, target, strict=True):
            columns = np.split(kernel.reshape(inputs, outputs), range(PANEL, outputs, PANEL), 1)
            for own, panel in zip(columns, panels, strict=True):
                panel[:, : own.shape[1]] = own
    return dataclasses.replace(matrix, values=jax.device_put(target, jax.P()), order=order)


_layers_first = jax.jit(functools.partial(jnp.moveaxis, source=LAYER_AXIS, destination=0))


def _zeros_on_huge_pages(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an array that is aligned, so that JAX takes it with no copy."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
