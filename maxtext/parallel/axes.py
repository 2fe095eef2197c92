"""Layers name logical axes; this table puts them on the mesh that `jax.set_mesh` made current."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import PartitionSpec

ROWS = ("data", "fsdp")
WEIGHTS = ("fsdp", "context")  # Weights are split over these, and gathered for use.
RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "batch": ROWS,
    "length": ("context",),
    "embed": WEIGHTS,
    "norm": (*WEIGHTS, "tensor"),
    "vocab": ("tensor",),
    "mlp": ("tensor",),
    "heads": ("tensor",),
    "head_size": ("tensor",),  # Only where the heads themselves do not divide.
}

Axes = Sequence[str | None]


def size(*mesh_axes: str) -> int:
    """Returns the number of devices along these axes of the current mesh."""
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[axis] for axis in mesh_axes)


def split(*mesh_axes: str) -> tuple[str, ...]:
    """Returns the axes that have several devices. A collective over the others would only copy."""
    return tuple(axis for axis in mesh_axes if size(axis) > 1)


def spec(shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Returns the partition spec of an array with these logical axes.

    Each mesh axis goes to the first dimension that asks for it and that it divides.
    """
    used: list[str] = []
    parts = []
    for length, name in zip(shape, axes, strict=True):
        taken: list[str] = []
        for mesh_axis in split(*RULES[name]):
            if mesh_axis not in used and length % size(*taken, mesh_axis) == 0:
                taken.append(mesh_axis)
        used += taken
        parts.append(tuple(taken) or None)
    return PartitionSpec(*parts)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Returns x, constrained to the sharding of these logical axes."""
    return jax.lax.with_sharding_constraint(x, spec(x.shape, axes))
