"""How PEFT names and shapes the adapter of one of our matrices, for reading and for writing.

A module's two matrices are MODULE.lora_A.weight, [rank, inputs], and MODULE.lora_B.weight,
[outputs, rank]. Where one parameter holds all of a layer's experts, they are [experts x rank,
inputs] and [outputs, rank x experts], and are named after the parameter's module. If both of its
parameters are adapted, the first has MODULE.base_layer.
"""

import math
from typing import NamedTuple

import numpy as np

from maxtext.checkpoints.huggingface.tensors import Tensor
from maxtext.models.architecture import Architecture
from maxtext.models.family import HuggingFaceFormat
from maxtext.models.layers.quantized import input_axes

PREFIX = "base_model.model."  # Of every tensor's name.
A, B = ".lora_A.weight", ".lora_B.weight"
INNER, GATE_UP = ".base_layer", "gate_up_proj"
# Our own entries in the file's metadata, which PEFT drops if it saves the adapter again. The first
# says that the experts' gate and up projections each have their own half of the rank.
OWN_RANKS, CHECKSUM, CHECKSUM_DTYPE = "parts_have_own_ranks", "base_checksum", "base_checksum_dtype"


class Sizes(NamedTuple):
    """The sizes of a matrix in transformers, which may hold several of ours side by side."""

    inputs: int
    outputs: int
    experts: int  # That one parameter holds; 1 for any other matrix.


def sizes(tensor: Tensor) -> Sizes:
    """Returns the sizes of the matrix that holds one of ours."""
    shape, axes = tensor.weight.shape, input_axes(tensor.weight)
    outputs = math.prod(shape[axes.stop :]) * tensor.stored.parts
    experts = tensor.experts if is_fused(tensor) else 1
    return Sizes(math.prod(shape[axes.start : axes.stop]), outputs, experts)


def is_fused(tensor: Tensor) -> bool:
    """Returns whether one parameter holds all of the experts."""
    return bool(tensor.experts) and not tensor.is_per_expert


def own_outputs(tensor: Tensor) -> slice:
    """Returns where our matrix lies among the outputs of the one that holds it."""
    index = tensor.index(tuple(map(range, tensor.weight.shape)))
    return index[-1 if tensor.stored.inputs_first else 0]


def module_of(name: str) -> str:
    """Returns the module that has the parameter of this name."""
    return name.rpartition(".")[0]


def from_peft(a: np.ndarray, b: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns PEFT's matrices as [experts, inputs, rank] and [experts, rank, outputs]."""
    return a.reshape(experts, -1, a.shape[1]).swapaxes(1, 2), b.reshape(len(b), -1, experts).T


def to_peft(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Undoes `from_peft`."""
    return a.swapaxes(1, 2).reshape(-1, a.shape[1]), b.T.reshape(b.shape[2], -1)


def imported(
    layout: HuggingFaceFormat, architecture: Architecture, name: str, x: np.ndarray
) -> np.ndarray:
    """Undoes the format's `export_weight`, which scales and reorders a matrix's last axis."""
    probe = np.stack([np.ones(x.shape[-1]), np.arange(x.shape[-1])]).astype(np.float32)
    gains, places = layout.export_weight(architecture, name, probe)
    if np.array_equal([gains, places], probe):
        return x
    return (x / gains)[..., np.argsort(places / gains)]
