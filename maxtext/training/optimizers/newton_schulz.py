"""Makes a sharded stack of matrices nearly orthogonal, with the work divided among all devices.

Weights are sharded inside each matrix, and the iteration multiplies a matrix by itself. Left to
the compiler, every device would gather or sum arrays the size of the whole stack, in every
iteration. So the devices trade shards first. They form teams; each team takes a few whole matrices,
and each of its members some of their columns. With enough layers a team is one device, and the
iterations exchange nothing.

Rows and columns may come in any order, and zeros may be added to them, as the result for the
others stays the same. So shards are joined as they come, and padded where they do not divide.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from maxtext.parallel import axes, shares
from maxtext_kernels import tiled

COEFFICIENTS = 3.4445, -4.775, 2.0315  # Of x, x^3 and x^5, for each singular value x.
_ITERATIONS = 5
_MAX_PADDING = 0.25  # More teams exchange less, and are worth so many matrices of zeros.
_MATRICES, _ROWS, _COLUMNS = range(3)  # The dimensions of a flattened stack.

_Function = Callable[[jax.Array], jax.Array]
_Groups = list[list[int]]  # Of devices, by their index along some mesh axes.


def orthogonalize(
    x: jax.Array, spec: PartitionSpec, inputs: Sequence[int], outputs: Sequence[int], eps: float
) -> jax.Array:
    """Returns x with the singular values of each of its matrices brought near to 1.

    Args:
      x: any number of matrices.
      spec: how x is sharded on the current mesh.
      inputs: the dimensions that make one side of a matrix.
      outputs: those that make the other. All remaining dimensions count the matrices.
      eps: added to the norm that each matrix is first divided by.
    """
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    # The products are rows x rows, so the rows are the shorter side.
    rows, columns = sorted((inputs, outputs), key=lambda side: _size(x, side))
    matrices = [d for d in range(x.ndim) if d not in (*rows, *columns)]
    order = (*matrices, *rows, *columns)
    # Devices with the same shard divide it, by matrices if they can, as that needs no trade.
    divided = shares.split_further(x.shape, spec, mesh_axes, first=matrices)
    parts = shares.mesh_axes_of(divided, x.ndim)

    def splitting(*dimensions: int) -> tuple[str, ...]:
        return tuple(axis for axis in mesh_axes if any(axis in parts[d] for d in dimensions))

    def with_whole_rows(stack: jax.Array) -> jax.Array:
        return _in_teams(stack, splitting(*rows, *columns), eps)

    def on_each_device(shard: jax.Array) -> jax.Array:
        ordered = shard.transpose(order)
        stack = ordered.reshape(-1, _size(shard, rows), _size(shard, columns))
        stack = _traded(with_whole_rows, stack, _COLUMNS, _ROWS, splitting(*rows))
        return stack.reshape(ordered.shape).transpose(np.argsort(order).tolist())

    # Without the constraints, the compiler would take up `divided` in the backward pass too.
    x = jax.lax.with_sharding_constraint(x, spec)
    x = jax.shard_map(on_each_device, in_specs=divided, out_specs=divided, check_vma=False)(x)
    return jax.lax.with_sharding_constraint(x, spec)


def _size(x: jax.Array, dimensions: Sequence[int]) -> int:
    return math.prod(x.shape[d] for d in dimensions)


def _in_teams(stack: jax.Array, mesh_axes: tuple[str, ...], eps: float) -> jax.Array:
    """Orthogonalizes matrices whose columns are split over these axes, a few in each team."""
    devices = axes.size(*mesh_axes)
    # A team's members are neighbours, as it is they who exchange data in every iteration.
    teams = np.arange(devices).reshape(_count_teams(len(stack), devices), -1)

    def team_sum(x: jax.Array) -> jax.Array:
        if teams.shape[1] == 1:
            return x
        return jax.lax.psum(x, mesh_axes, axis_index_groups=teams.tolist())

    def iterate(own: jax.Array) -> jax.Array:
        return _iterate(own, team_sum, eps)

    return _traded(iterate, stack, _MATRICES, _COLUMNS, mesh_axes, teams.T.tolist())


def _count_teams(matrices: int, devices: int) -> int:
    """Returns the most teams of equal size among which the matrices divide with little padding."""
    return max(
        teams
        for teams in range(1, devices + 1)
        if devices % teams == 0 and -matrices % teams <= _MAX_PADDING * matrices
    )


def _traded(
    function: _Function,
    x: jax.Array,
    split: int,
    joined: int,
    mesh_axes: tuple[str, ...],
    groups: _Groups | None = None,
) -> jax.Array:
    """Returns function(x), computed while the devices have one dimension split and another joined.

    They trade along the mesh axes, or only within each of `groups`.
    """
    devices = len(groups[0]) if groups else axes.size(*mesh_axes)
    if devices == 1:
        return function(x)
    length = x.shape[split]
    x = tiled.pad(x, devices, split)
    x = jax.lax.all_to_all(x, mesh_axes, split, joined, axis_index_groups=groups, tiled=True)
    x = function(x)
    x = jax.lax.all_to_all(x, mesh_axes, joined, split, axis_index_groups=groups, tiled=True)
    return jax.lax.slice_in_dim(x, 0, length, axis=split)


def _iterate(x: jax.Array, team_sum: _Function, eps: float) -> jax.Array:
    """Runs the iterations on [matrices, rows, this device's columns]."""
    a, b, c = COEFFICIENTS

    def iteration(_: int, x: jax.Array) -> jax.Array:
        gram = team_sum(x @ x.mT)
        if x.shape[_COLUMNS] < x.shape[_ROWS]:  # Cheaper than each member squaring all of `gram`.
            return a * x + gram @ (b * x + c * (gram @ x))
        return a * x + (b * gram + c * (gram @ gram)) @ x

    norm = jnp.sqrt(team_sum(jnp.square(x).sum((_ROWS, _COLUMNS), keepdims=True)))
    return jax.lax.fori_loop(0, _ITERATIONS, iteration, x / (norm + eps))
