"""The device that the program being traced is for."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str  # "cpu", "gpu" or "tpu"
    kind: str  # As in "NVIDIA H100 80GB HBM3".

    @property
    def is_present(self) -> bool:
        """False when compiling ahead of time for hardware that this machine lacks."""
        return self.kind == jax.devices()[0].device_kind


def current_target() -> Target:
    """That of the current mesh; without one, the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    kind = device.device_kind
    return Target("cpu" if kind == "cpu" else "tpu" if kind.startswith("TPU") else "gpu", kind)
