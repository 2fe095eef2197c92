"""Measures a compiled step's memory on each device, and lists its collectives."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"\b[a-z]+(\d+)\w*\[([\d,]*)\]")
# How the TPU compiler refuses a program, as in "Used 40.1G of 31.25G hbm".
_USED = re.compile(r"Used ([\d.]+)([KMGT]) of|temporaries \(([\d.]+)([KMGT])\)")


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The memory of one device, in bytes, and the collectives of the step."""

    weights: int
    optimizer: int
    activations: int  # At their peak, with the gradients and the gathered weights.
    host: int  # The optimizer state that is offloaded to the host.
    limit: int | None
    refused: bool  # By the compiler, for lack of memory.
    collectives: Mapping[str, list[int]]  # The size of each one's result.
    host_activations: int  # The activations that the remat policy offloads to the host.

    @property
    def total(self) -> int:
        """The peak of the device's memory."""
        return self.weights + self.optimizer + self.activations

    @property
    def fits(self) -> bool:
        """Whether that is within the device's limit."""
        return not self.refused and self.total <= (self.limit or math.inf)


def held(tree: Any, on_host: bool = False) -> int:
    """Returns the bytes of a tree of abstract arrays on one device, or in its host memory."""
    leaves = (
        x for x in jax.tree.leaves(tree) if on_host == (x.sharding.memory_kind == "pinned_host")
    )
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def measure(
    compile_step: Callable[[], jax.stages.Compiled], weights: Any, optimizer: Any, limit: int | None
) -> Footprint:
    """Compiles the step, and returns its footprint. `weights` and `optimizer` are abstract."""
    state, host, text = held(weights) + held(optimizer), held(optimizer, on_host=True), ""
    try:
        compiled = compile_step()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or not (used := _USED.search(str(error))):
            raise
        number, unit = filter(None, used.groups())
        peak = int(float(number) * 1024 ** " KMGT".index(unit))
        if used[3]:  # That form of the message counts only the temporaries.
            peak += state
        offloaded = 0
    else:
        sizes, text = compiled.memory_analysis(), compiled.as_text() or ""
        assert sizes
        # The reported peak counts the host too, and a small program may report no temporaries.
        offloaded = sizes.host_temp_size_in_bytes
        peak = sizes.peak_memory_in_bytes - sizes.host_argument_size_in_bytes - offloaded
        peak = max(peak, state + sizes.temp_size_in_bytes)
    collectives = collections.defaultdict(list)
    for results, name in _COLLECTIVE.findall(text):
        collectives[name].append(max(map(_bytes, _ARRAY.findall(results)), default=0))
    return Footprint(
        weights=held(weights),
        optimizer=held(optimizer),
        activations=max(0, peak - state),
        host=host,
        limit=limit,
        refused=not text,
        collectives=collectives,
        host_activations=offloaded,
    )


def _bytes(array: tuple[str, str]) -> int:
    bits, shape = array
    return int(bits) * math.prod(int(n) for n in shape.split(",") if n) // 8


def size(count: float) -> str:
    """Returns a number of bytes in MiB or GiB."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**27 else f"{count / 2**20:,.2f} MiB"


def describe(footprint: Footprint) -> str:
    """Returns the footprint as a table."""
    f = footprint
    verdict = "it fits" if f.fits else "it does not fit"
    room = f" of {size(f.limit)}: {verdict}" if f.limit else "; this device's memory is not known"
    lines = [
        "Memory on each device",
        f"  weights      {size(f.weights):>12}",
        f"  optimizer    {size(f.optimizer):>12}",
        f"  activations  {size(f.activations):>12}  with gradients and gathered weights",
        f"  total        {size(f.total):>12}{room}",
        f"  host         {size(f.host + f.host_activations):>12}  offloaded",
        "Collectives in the program (one inside a loop counts once)",
    ]
    for name, sizes in sorted(f.collectives.items()):
        lines.append(f"  {name:19}{len(sizes):>4}, the largest {size(max(sizes))}")
    if not f.collectives:
        lines.append("  not known, as the compiler refused it" if f.refused else "  none")
    return "\n".join(lines)
