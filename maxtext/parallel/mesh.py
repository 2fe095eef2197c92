"""The device mesh."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from maxtext.errors import UserError

AXES = ("data", "fsdp", "context", "tensor")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Sizes by axis, within a slice (ici) and across slices (dcn). A -1 takes the rest."""

    ici: Mapping[str, int]
    dcn: Mapping[str, int]
    slices: int = -1  # -1: as the devices report.


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device]) -> Mesh:
    """Returns the devices as a mesh with AXES. Raises UserError if the sizes do not fit them."""
    reported = len({getattr(device, "slice_index", 0) for device in devices})
    slices = config.slices
    if slices < 0 and devices[0].platform == "cpu":  # CPUs have no slices: any split is as good.
        slices = abs(math.prod(config.dcn.values()))
    elif slices < 0:
        slices = reported
    dcn = _fill("dcn", config.dcn, slices, "slices")
    if len(devices) % slices:
        raise UserError(
            f"{len(devices)} devices cannot be split into {slices} slices; change num_slices or "
            "the dcn_*_parallelism keys"
        )
    ici = _fill("ici", config.ici, len(devices) // slices, "devices in a slice")
    if devices[0].platform != "cpu" and slices == reported:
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


def _fill(prefix: str, sizes: Mapping[str, int], total: int, unit: str) -> list[int]:
    """Returns the sizes in the order of AXES, with a -1 replaced by the rest of `total`."""
    keys = ", ".join(f"{prefix}_{axis}_parallelism={sizes[axis]}" for axis in AXES)
    if list(sizes.values()).count(-1) > 1:
        raise UserError(f"{keys}: only one of them can be -1")
    given = abs(math.prod(sizes.values()))
    filled = [total // given if sizes[axis] == -1 else sizes[axis] for axis in AXES]
    if math.prod(filled) != total:
        raise UserError(
            f"{keys} do not divide the {total} {unit}: their product must be {total}, "
            "and one of them may be -1 to take the rest"
        )
    return filled
