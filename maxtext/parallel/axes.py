"""Layers name logical axes; this table puts them on the mesh that `jax.set_mesh` made current."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

ROWS = ("data", "fsdp", "fsdp_transpose", "expert")
# Weights are split over these, and gathered for use.
WEIGHTS = ("fsdp", "fsdp_transpose", "expert", "context")
RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "batch": ROWS,
    "length": ("context",),
    "embed": WEIGHTS,
    "norm": (*WEIGHTS, "tensor"),
    "vocab": ("tensor",),
    # In this order, a gather over fsdp_transpose leaves each device its own part for `tensor`.
    "mlp": ("tensor", "fsdp_transpose"),
    "expert": ("expert",),  # Any other weight is split over it as over fsdp.
    "heads": ("tensor",),
    "head_size": ("tensor",),  # Only where the heads themselves do not divide.
}

Axes = Sequence[str | None]
_REPLICA = "replica"  # The name of the axis that `for_each_replica` maps over.


def size(*mesh_axes: str) -> int:
    """Returns the number of devices along these axes of the current mesh."""
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[axis] for axis in mesh_axes)


def split(*mesh_axes: str) -> tuple[str, ...]:
    """Returns those of the axes that an array can be split over here.

    They have several devices, as a collective over the others would only copy. Inside
    `for_each_replica`, `data` is not among them.
    """
    taken = "data" if _is_in_a_replica() else None
    return tuple(axis for axis in mesh_axes if size(axis) > 1 and axis != taken)


def for_each_replica(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function mapped over a leading axis, with one entry for each index of `data`.

    Each replica of the model runs it on its own devices and exchanges nothing with the others.
    """
    return jax.vmap(function, axis_name=_REPLICA, spmd_axis_name="data")


def _is_in_a_replica() -> bool:
    try:
        jax.lax.axis_size(_REPLICA)
    except NameError:  # JAX has no other public way to ask whether an axis is bound.
        return False
    return True


def spec(shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Returns the partition spec of an array with these logical axes.

    Each mesh axis goes to the first dimension that asks for it and that it divides. "embed" asks
    last, which leaves fsdp_transpose to the hidden axis of an MLP, and `expert` to the experts.
    """
    used: list[str] = []
    parts: list[list[str]] = [[] for _ in shape]
    dimensions = zip(axes, shape, parts, strict=True)
    for name, length, taken in sorted(dimensions, key=lambda dimension: dimension[0] == "embed"):
        for mesh_axis in split(*RULES[name]):
            if mesh_axis not in used and length % size(*taken, mesh_axis) == 0:
                taken.append(mesh_axis)
        used += taken
    return PartitionSpec(*(tuple(taken) or None for taken in parts))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Returns x, constrained to the sharding of these logical axes."""
    return jax.lax.with_sharding_constraint(x, spec(x.shape, axes))
