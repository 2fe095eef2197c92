"""Probes of the devices themselves: what they are, their matmuls and their collectives."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from maxtext.commands.doctor import attention, measure
from maxtext.commands.doctor.findings import Finding, Status, verdict
from maxtext.commands.doctor.measure import Doing
from maxtext.runtime import hardware
from maxtext_kernels import cpu_matmul

_AXIS = "device"
_PERIOD = 64  # Of the numbers that are sent, so that float32 holds their sums exactly.


def flag_variables() -> dict[str, str]:
    """Returns the compilers' flags, the user's and ours, as environment variables."""
    return {
        name: os.environ[name] for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS") if name in os.environ
    }


def describe(doing: Doing) -> Iterator[Finding]:
    """Yields what JAX has found. The later checks are chosen from its figures."""
    devices = jax.devices()
    first, memory = devices[0], hardware.memory_limit(devices)
    kinds = sorted({device.device_kind for device in devices})
    figures = {
        "platform": first.platform,
        "kind": first.device_kind,
        "count": len(devices),
        "processes": jax.process_count(),
        "slices": len(_slices()),
        "memory_bytes": memory,
        "compute_capability": getattr(first, "compute_capability", None),
        "runtime": " ".join(first.client.platform_version.split()),
        "flags": flag_variables(),
        "backends": attention.usable_backends(),
    }
    detail = f"{len(devices)} x {' and '.join(kinds)} in {jax.process_count()} process(es)"
    if memory:
        detail += f", with {memory / hardware.GIB:.1f} GiB each"
    yield Finding("devices", Status.OK, detail, figures)


def matmul(doing: Doing) -> Iterator[Finding]:
    """Yields the rate of large matmuls on all of this process's devices at once."""
    mesh, is_cpu = measure.local_mesh(), jax.default_backend() == "cpu"
    size, dtype = (2048, "float32") if is_cpu else (8192, "bfloat16")
    doing(f"multiplying matrices of {size:,} x {size:,}")

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        if is_cpu:  # It is faster than XLA's, and training uses it where it can.
            return cpu_matmul.contract(a, 1, b, 0, jnp.float32)
        return jnp.matmul(a, b, preferred_element_type=jnp.float32)

    def operands(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Small whole numbers, so that the product is exact in any order.
        a, b = jax.random.randint(jax.random.key(seed[0]), (2, size, size), -8, 9).astype(dtype)
        return a, b

    def is_right(a: jax.Array, b: jax.Array, product: jax.Array) -> jax.Array:
        # The sums of the product's rows follow from those of b's, in integers and with no matmul.
        a, b, product = (x.astype(jnp.int32) for x in (a, b, product))
        return (product.sum(1) == (a * b.sum(1)).sum(1)).all()[None]

    with jax.set_mesh(mesh):
        a, b = measure.on_each_device(operands, mesh)(measure.device_numbers(mesh))
        call = functools.partial(measure.on_each_device(multiply, mesh), a, b)
        right = np.asarray(measure.on_each_device(is_right, mesh)(a, b, call()))
        seconds = measure.seconds(call)
    tflops, peak = 2 * size**3 / seconds / 1e12, hardware.peak_tflops(jax.devices()[0])
    detail = f"{tflops:.3g} TFLOP/s on each device in {dtype}"
    if peak:
        detail += f", {tflops / peak:.0%} of the published {peak:g}"
    if not right.all():
        detail = f"a wrong product on local device {np.flatnonzero(~right).tolist()}"
    figures = {"seconds": seconds, "tflops": tflops, "dtype": dtype, "published_tflops": peak}
    yield Finding("matmul", verdict(bool(right.all())), detail, figures)


def collectives(doing: Doing) -> Iterator[Finding]:
    """Yields the bandwidth of the three collectives of training, within slices and between them."""
    slices = _slices()
    if jax.device_count() == 1:
        yield Finding("collectives", Status.SKIPPED, "there is only one device")
    elif len(slices) == 1 or len(set(map(len, slices))) > 1:
        yield from _collectives("", [jax.devices()], doing)
    else:
        unit = "node" if jax.default_backend() == "gpu" else "slice"
        if len(slices[0]) > 1:
            yield from _collectives(f" in a {unit}", slices, doing)
        yield from _collectives(f" across {unit}s", list(zip(*slices, strict=True)), doing)


def _slices() -> list[list[jax.Device]]:
    """Returns the devices by slice. XLA makes each GPU node one."""
    slices: dict[int, list[jax.Device]] = {}
    for device in jax.devices():
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    return list(slices.values())


def _collectives(
    where: str, groups: Sequence[Sequence[jax.Device]], doing: Doing
) -> Iterator[Finding]:
    """Yields the findings for collectives that run in all the groups at once."""
    mesh = Mesh(np.array(groups), ("group", _AXIS))
    count = mesh.shape[_AXIS]
    whole = 2**21 if jax.default_backend() == "cpu" else 2**26  # Float32 numbers.
    part = -(-whole // (count * 1024)) * 1024
    whole, total = part * count, count * (count - 1) // 2

    def pattern(length: int, start: jax.typing.ArrayLike = 0) -> jax.Array:
        return (jnp.arange(length) + start) % _PERIOD

    def rank() -> jax.Array:
        return jax.lax.axis_index(_AXIS)

    # By name: the collective, the length that a device sends, and what it must get. Each device
    # sends the pattern plus its own rank.
    cases: dict[str, tuple[Callable[..., jax.Array], int, Callable[[], jax.Array]]] = {
        "all-reduce": (jax.lax.psum, whole, lambda: pattern(whole) * count + total),
        "all-gather": (
            functools.partial(jax.lax.all_gather, tiled=True),
            part,
            lambda: pattern(whole) + jnp.arange(whole) // part,
        ),
        "reduce-scatter": (
            functools.partial(jax.lax.psum_scatter, tiled=True),
            whole,
            lambda: pattern(part) * count + total,
        ),
    }

    def everywhere(function: Callable[..., jax.Array]) -> jax.stages.Wrapped:
        def with_axes(*arrays: jax.Array) -> jax.Array:
            return function(*(x[0, 0] for x in arrays))[None, None]

        spec = jax.P("group", _AXIS)
        return jax.jit(jax.shard_map(with_axes, in_specs=spec, out_specs=spec, check_vma=False))

    def check(name: str) -> Finding:
        collective, length, expected = cases[name]
        with jax.set_mesh(mesh):
            sent = everywhere(lambda: (pattern(length) + rank()).astype(jnp.float32))()
            call = functools.partial(everywhere(lambda x: collective(x, _AXIS)), sent)
            compared = everywhere(lambda got: (got == expected()).all())(call())
            seconds = measure.seconds(call, calls=3)
        is_right = all(np.asarray(shard.data).all() for shard in compared.addressable_shards)
        # As NCCL's tests count it: the bytes that a ring would take through each device's link.
        passes = 2 if name == "all-reduce" else 1
        rate = passes * 4 * whole * (count - 1) / count / seconds / 1e9
        detail = f"{rate:.3g} GB/s, with {4 * whole / 2**20:.0f} MiB among {count} devices"
        figures = {"seconds": seconds, "bus_gigabytes_per_second": rate, "devices": count}
        detail = detail if is_right else "wrong values arrived"
        return Finding(name + where, verdict(is_right), detail, figures)

    for name in cases:
        doing(f"running the {name}{where}")
        yield check(name)
