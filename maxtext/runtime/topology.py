"""Parses a compile_topology, such as v6e-256, into the shape of a slice, without loading JAX."""

import dataclasses
import math
import re

from maxtext.errors import UserError, shorten

MAX_DEVICES = 65_536
GPUS_IN_A_HOST = 8
_FLAT = "v5e", "v6e"  # Their chips lie in two dimensions. The others' names count two to a chip.
_CUBE = 4  # Larger slices in three dimensions are made of cubes with this side.


@dataclasses.dataclass(frozen=True)
class Topology:
    """One slice of TPUs, or a number of H100s.

    Attributes:
      family: such as v6e or h100.
      count: the number in its name.
      sides: of a TPU slice, in chips. Empty for GPUs.
    """

    family: str
    count: int
    sides: tuple[int, ...] = ()

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Whether the links along each of three sides close into a ring."""
        if self.family in _FLAT:
            return *(side == 16 for side in self.sides), False
        return (min(self.sides) >= _CUBE,) * 3


def parse(name: str, slices: int = 1) -> Topology:
    """Returns the topology of that name. Raises UserError if there is none, or too many devices."""
    pattern = r"(v4|v5e|v5p|v6e|tpu7x|h100)-([1-9]\d{0,4})"
    match = re.fullmatch(pattern, "h100-8" if name == "a3" else name)
    if not match or int(match[2]) * slices > MAX_DEVICES:
        raise UserError(
            f"compile_topology={shorten(name)} is not known; give v4-N, v5e-N, v5p-N, v6e-N, "
            f"tpu7x-N, h100-N or a3, of up to {MAX_DEVICES:,} devices in all slices, or leave it "
            "empty for this machine"
        )
    family, count = match[1], int(match[2])
    if family != "h100":
        return Topology(family, count, _sides(family, count))
    if count > GPUS_IN_A_HOST and count % GPUS_IN_A_HOST:
        raise UserError(f"compile_topology={name}: hosts have {GPUS_IN_A_HOST} GPUs each")
    return Topology(family, count)


def _sides(family: str, count: int) -> tuple[int, ...]:
    is_power = count.bit_count() == 1
    if family in _FLAT:
        if is_power and count != 2 and count <= 256:
            return _most_even(count, 2)
        sizes = "1, or a power of two from 4 to 256"
    else:
        cubes, rest = divmod(count, 2 * _CUBE**3)
        if not rest:
            return tuple(_CUBE * side for side in _most_even(cubes, 3))
        if count == 8:
            return 2, 2, 1
        if (is_power and count > 8) or (family, count) == ("tpu7x", 2):
            return _most_even(count // 2, 3)
        sizes = f"a power of two from 8, or a multiple of {2 * _CUBE**3}"
    raise UserError(f"compile_topology={family}-{count}: give {sizes}")


def _most_even(product: int, count: int) -> tuple[int, ...]:
    """Returns `count` factors of the product, in rising order, whose sum is the least."""
    if count == 1:
        return (product,)
    firsts = (n for n in range(1, math.isqrt(product) + 1) if product % n == 0)
    return min((tuple(sorted([n, *_most_even(product // n, count - 1)])) for n in firsts), key=sum)
