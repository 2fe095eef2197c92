"""Finds the device that the program being traced will run on."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device to compile for, which this machine need not have."""

    platform: str  # "cpu", "gpu" or "tpu"
    kind: str  # As in "NVIDIA H100 80GB HBM3".

    @property
    def is_present(self) -> bool:
        """Whether this machine has the device. False when compiling ahead for another one."""
        return self.kind == jax.devices()[0].device_kind


def current_target() -> Target:
    """Returns the kind of device in the current mesh or, without one, of the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    kind = device.device_kind
    return Target("cpu" if kind == "cpu" else "tpu" if kind.startswith("TPU") else "gpu", kind)
