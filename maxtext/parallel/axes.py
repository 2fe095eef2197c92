"""Decides how arrays are sharded, by mapping their logical axes to the axes of the mesh.

A layer gives each dimension of an array a logical name, such as "embed" or "heads". `RULES` lists
the mesh axes that may split each name. The mesh is the one that `jax.set_mesh` made current.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from maxtext.parallel.mesh import AXES

# The mesh axes that split a batch's rows. Outside the pipeline's loop, "pipeline" acts as fsdp.
ROWS = ("diloco", "data", "fsdp", "fsdp_transpose", "expert", "pipeline")
# The mesh axes over which weights are stored in shards, and gathered before use (FSDP).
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
    "expert": ("expert",),  # For all other weights, this mesh axis acts as fsdp.
    "heads": ("tensor",),
    "head_size": ("tensor",),  # Only where the heads themselves do not divide.
}

# The order in which dimensions choose their mesh axes in `spec`. Any other name has 0.
_TURNS: dict[str | None, int] = {"layers": -1, "embed": 1}

Axes = Sequence[str | None]


def is_our_mesh() -> bool:
    """Returns whether the current mesh has this trainer's axes. A user's own loop may lack them."""
    return jax.sharding.get_abstract_mesh().axis_names == AXES


def size(*mesh_axes: str) -> int:
    """Returns the number of devices along these axes of the current mesh; 1 if it is not ours."""
    if not is_our_mesh():
        return 1
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[axis] for axis in mesh_axes)


def split(*mesh_axes: str) -> tuple[str, ...]:
    """Returns those of the mesh axes that an array can be split over here.

    It leaves out axes of size 1, and the axis that an enclosing `for_each` maps over.
    """
    return tuple(axis for axis in mesh_axes if size(axis) > 1 and not _is_mapped(axis))


def for_each(mesh_axis: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `jax.vmap(function)`, with the mapped axis sharded over a mesh axis.

    The devices at each index of that axis run the function on their own, without communicating with
    those at other indices.
    """
    return jax.vmap(function, axis_name=f"each_{mesh_axis}", spmd_axis_name=mesh_axis)


def index(mesh_axis: str) -> jax.Array:
    """Inside `for_each`, returns the index along the mesh axis that the function is run for."""
    return jax.lax.axis_index(f"each_{mesh_axis}")


def _is_mapped(mesh_axis: str) -> bool:
    try:
        jax.lax.axis_size(f"each_{mesh_axis}")
    except NameError:  # JAX has no other public way to ask whether an axis is bound.
        return False
    return True


def spec(shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Returns the partition spec of an array with these logical axes.

    Each mesh axis goes to the first dimension whose rule lists it, and whose length it divides.
    "layers" chooses first. "embed" chooses last, which leaves fsdp_transpose to the hidden axis of
    an MLP, and `expert` to the experts.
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
