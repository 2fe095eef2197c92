"""What the probes share: a mesh of this process's devices, and a timer."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

# A probe calls this with what it is about to do, so that a hang or a crash can be attributed.
Doing = Callable[[str], None]
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 3, 0.2, 50


def local_mesh() -> Mesh:
    """Returns this process's devices, along the axis "device"."""
    return Mesh(jax.local_devices(), "device")


def by_device(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that gives each device of such a mesh its part of the first axis."""
    return NamedSharding(mesh, jax.P("device"))


def device_numbers(mesh: Mesh) -> jax.Array:
    """Returns an array of which each device holds its own number, to use as a random seed."""
    return jax.device_put(np.arange(mesh.size, dtype=np.int32), by_device(mesh))


def on_each_device(function: Callable[..., Any], mesh: Mesh) -> jax.stages.Wrapped:
    """Returns the jitted function, which each device runs on its own part of the first axis."""
    spec = jax.P("device")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def seconds(call: Callable[[], Any], calls: int | None = None) -> float:
    """Returns the time of one call: the best of three rounds, after one call that is not counted.

    A round makes several calls before it waits, which hides the cost of launching them. Their
    number follows from the first call's time, unless `calls` is given. A program that spans
    processes must give it, because all of them must make the same number of calls.
    """

    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / count

    first = timed(1)
    calls = calls or max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / first)))
    return min(timed(calls) for _ in range(_ROUNDS))
