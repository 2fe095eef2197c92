"""Finds the device that the program being traced will run on."""

import dataclasses
import re

import jax

# By a pattern of the name, for NVIDIA GPUs that are not in this machine and so cannot be asked.
_CAPABILITIES = {
    r"V100": (7, 0),
    r"T4": (7, 5),
    r"A(30|100|800)": (8, 0),
    r"A(10G?|40)|RTX 30\d0": (8, 6),
    r"L(4|20|40S?)|RTX 40\d0": (8, 9),
    r"G?H(20|100|200|800)": (9, 0),
    r"G?B[12]00": (10, 0),
    r"G?B300": (10, 3),
    r"RTX 50[5-9]0|RTX PRO \d+": (12, 0),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device to compile for, which this machine need not have."""

    platform: str  # "cpu", "gpu" or "tpu"
    kind: str  # As in "NVIDIA H100 80GB HBM3".

    @property
    def is_present(self) -> bool:
        """Whether this machine has the device. False when compiling ahead for another one."""
        return self.kind == jax.devices()[0].device_kind

    @property
    def capability(self) -> tuple[int, int]:
        """An NVIDIA GPU's compute capability, such as (8, 0) for an A100. Otherwise (0, 0).

        A GPU that is present says it. That of any other is looked up by its name.
        """
        reported = getattr(jax.devices()[0], "compute_capability", "") if self.is_present else ""
        if match := re.fullmatch(r"(\d+)\.(\d+)\w*", str(reported)):
            return int(match[1]), int(match[2])
        names = (name for name in _CAPABILITIES if re.search(rf"\b({name})\b", self.kind))
        return _CAPABILITIES.get(next(names, ""), (0, 0))


def current_target() -> Target:
    """Returns the kind of device in the current mesh or, without one, of the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    kind = device.device_kind
    return Target("cpu" if kind == "cpu" else "tpu" if kind.startswith("TPU") else "gpu", kind)
