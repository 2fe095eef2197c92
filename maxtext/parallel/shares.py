"""Reads partition specs, and extends them to shard an array over axes that would replicate it."""

from collections.abc import Iterable, Sequence

from jax.sharding import PartitionSpec

from maxtext.parallel import axes


def mesh_axes_of(spec: PartitionSpec, rank: int) -> list[tuple[str, ...]]:
    """Returns the mesh axes that split each dimension of an array of this rank."""
    entries = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
    return entries + [()] * (rank - len(entries))


def split_further(
    shape: Sequence[int], spec: PartitionSpec, mesh_axes: Iterable[str], first: Sequence[int] = ()
) -> PartitionSpec:
    """Returns the spec with each of these mesh axes on the first dimension that it divides.

    The dimensions in `first` are tried before the others. An axis comes after those that its
    dimension has, so each device's new shard is a part of its old one. An axis that is in use
    already, or that divides no dimension, is passed over.
    """
    parts, order = mesh_axes_of(spec, len(shape)), (*first, *range(len(shape)))
    for axis in axes.split(*mesh_axes):
        fitting = [d for d in order if shape[d] % axes.size(*parts[d], axis) == 0]
        if fitting and not any(axis in part for part in parts):
            parts[fitting[0]] += (axis,)
    return PartitionSpec(*(part or None for part in parts))
