"""Layers name logical axes; this table puts them on the mesh that `jax.set_mesh` made current."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from maxtext.parallel.mesh import AXES

# Outside a pipeline's loop, its stages share the work as more shards of fsdp.
ROWS = ("diloco", "data", "fsdp", "fsdp_transpose", "expert", "pipeline")
# Weights are split over these, and gathered for use.
WEIGHTS = ("fsdp", "fsdp_transpose", "expert", "context", "pipeline")
RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "batch": ROWS,
    "length": ("context",),
    "embed": WEIGHTS,
    "norm": (*WEIGHTS, "tensor"),
    "layers": ("pipeline",),
    "microbatch": ("pipeline",),
    "vocab": ("tensor",),
    # In this order, a gather over fsdp_transpose leaves each device its own part for `tensor`.
    "mlp": ("tensor", "fsdp_transpose"),
    "expert": ("expert",),  # Any other weight is split over it as over fsdp.
    "heads": ("tensor",),
    "head_size": ("tensor",),  # Only where the heads themselves do not divide.
}

_TURNS: dict[str | None, int] = {"layers": -1, "embed": 1}

Axes = Sequence[str | None]


def is_our_mesh() -> bool:
    """Returns whether the current mesh is a job's. A user's loop may have another, or none."""
    return jax.sharding.get_abstract_mesh().axis_names == AXES


def size(*mesh_axes: str) -> int:
    """Returns the number of devices along these axes of the current mesh; 1 if it is not ours."""
    if not is_our_mesh():
        return 1
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[axis] for axis in mesh_axes)


def split(*mesh_axes: str) -> tuple[str, ...]:
    """Returns those of the axes that an array can be split over here.

    They have several devices, as a collective over the others would only copy. Inside `for_each`,
    its axis is not among them.
    """
    return tuple(axis for axis in mesh_axes if size(axis) > 1 and not _is_mapped(axis))


def for_each(mesh_axis: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function mapped over a leading axis, with an entry for each index of a mesh axis.

    The devices at each index run it by themselves, and exchange nothing with the others.
    """
    return jax.vmap(function, axis_name=f"each_{mesh_axis}", spmd_axis_name=mesh_axis)


def index(mesh_axis: str) -> jax.Array:
    """Returns the entry that a function is called for, inside `for_each`."""
    return jax.lax.axis_index(f"each_{mesh_axis}")


def _is_mapped(mesh_axis: str) -> bool:
    try:
        jax.lax.axis_size(f"each_{mesh_axis}")
    except NameError:  # JAX has no other public way to ask whether an axis is bound.
        return False
    return True


def spec(shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Returns the partition spec of an array with these logical axes.

    Each mesh axis goes to the first dimension that asks for it and that it divides. "layers" asks
    first. "embed" asks last, which leaves fsdp_transpose to the hidden axis of an MLP, and `expert`
    to the experts.
    """
    used: list[str] = []
    parts: list[list[str]] = [[] for _ in shape]
    dimensions = zip(axes, shape, parts, strict=True)
    for name, length, taken in sorted(
        dimensions, key=lambda dimension: _TURNS.get(dimension[0], 0)
    ):
        for mesh_axis in split(*RULES[name]):
            if mesh_axis not in used and length % size(*taken, mesh_axis) == 0:
                taken.append(mesh_axis)
        used += taken
    return PartitionSpec(*(tuple(taken) or None for taken in parts))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Returns x, constrained to the sharding of these logical axes."""
    return jax.lax.with_sharding_constraint(x, spec(x.shape, axes))
