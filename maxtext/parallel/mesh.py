"""The device mesh."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from maxtext.errors import UserError, shorten

AXES = ("diloco", "data", "pipeline", "fsdp", "fsdp_transpose", "expert", "context", "tensor")
COPIES = "diloco", "data"  # Each index of these has all of the weights.
_RARE_AXES = ("diloco", "pipeline", "fsdp_transpose", "expert")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Sizes by axis, within a slice (ici) and across slices (dcn). A -1 takes the rest.

    A slice is what a fast interconnect joins: a TPU slice, or the GPUs of one host.
    """

    ici: Mapping[str, int]
    dcn: Mapping[str, int]
    slices: int = -1  # -1: as the devices report.


def split(
    config: MeshConfig, devices: Sequence[jax.Device]
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns each axis's size within a slice, and across slices. Raises UserError if none fit."""
    slices, reported = config.slices, _slice_sizes(devices)
    if devices[0].platform == "cpu":  # CPUs have no slices: any split is as good.
        slices = abs(math.prod(config.dcn.values())) if slices < 0 else slices
    elif slices in (-1, len(reported)):
        slices = len(reported)
        if len(set(reported)) > 1:
            raise UserError(
                f"the job's hosts or slices have unequal numbers of devices: {shorten(reported)}. "
                "Give each the same number, as with one pod on each node; or set num_slices=1 to "
                "treat them all as one, at a cost in speed"
            )
    unit = "slices (each host of GPUs is one)" if devices[0].platform == "gpu" else "slices"
    dcn = _fill("dcn", config.dcn, slices, unit)
    if len(devices) % slices:
        raise UserError(
            f"{len(devices)} devices cannot be split into {slices} slices; change num_slices or "
            "the dcn_*_parallelism keys"
        )
    unit = "devices in a slice"
    if devices[0].platform == "gpu" and slices > 1:
        unit = "GPUs of a host (the dcn_*_parallelism keys go across hosts)"
    return _fill("ici", config.ici, len(devices) // slices, unit), dcn


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device]) -> Mesh:
    """Returns the devices as a mesh with AXES. Raises UserError if the sizes do not fit them."""
    ici, dcn = (list(sizes.values()) for sizes in split(config, devices))
    slices = math.prod(dcn)
    if devices[0].platform != "cpu" and slices == len(_slice_sizes(devices)):
        place = functools.partial(mesh_utils.create_hybrid_device_mesh, ici, dcn, devices)
        if slices == 1:
            place = functools.partial(mesh_utils.create_device_mesh, ici, devices)
        try:
            return Mesh(place(), AXES)
        except NotImplementedError:  # An axis is shorter than a side of the torus.
            return Mesh(place(allow_split_physical_axes=True), AXES)
    # Consecutive devices form a slice, and each axis runs over slices, then within one.
    order = [axis + half for axis in range(len(AXES)) for half in (0, len(AXES))]
    grid = np.reshape(np.array(devices), (*dcn, *ici)).transpose(order)
    return Mesh(grid.reshape(np.multiply(dcn, ici)), AXES)


def worth_naming(sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the sizes for a message or a record. A rarely used axis is left out where it is 1."""
    return {axis: size for axis, size in sizes.items() if size != 1 or axis not in _RARE_AXES}


def _slice_sizes(devices: Sequence[jax.Device]) -> list[int]:
    """Returns the number of devices in each slice that they report, the largest first."""
    sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    return sorted(sizes.values(), reverse=True)


def _fill(prefix: str, sizes: Mapping[str, int], total: int, unit: str) -> dict[str, int]:
    """Returns the sizes in the order of AXES, with a -1 replaced by the rest of `total`."""
    keys = ", ".join(f"{prefix}_{axis}_parallelism={n}" for axis, n in worth_naming(sizes).items())
    if list(sizes.values()).count(-1) > 1:
        raise UserError(f"{keys}: only one of them can be -1")
    given = abs(math.prod(sizes.values()))
    filled = {axis: total // given if sizes[axis] == -1 else sizes[axis] for axis in AXES}
    if math.prod(filled.values()) != total:
        raise UserError(
            f"{keys} do not divide the {total} {unit}: their product must be {total}, "
            "and one of them may be -1 to take the rest"
        )
    return filled
