"""The probe of the experts' grouped matmul: both passes, on every device of the process."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.commands.doctor import measure
from maxtext.commands.doctor.findings import Finding, verdict
from maxtext.commands.doctor.measure import Doing
from maxtext_kernels import grouped
from maxtext_kernels.grouped import selection
from maxtext_kernels.target import current_target

# Each group's share of the rows, in 64ths. Some are empty, and the last rows are in no group.
_SHARES = 0, 21, 1, 9, 0, 13, 5, 11


def probe(doing: Doing) -> Iterator[Finding]:
    """Yields whether the product and its gradients are exact, and their speed."""
    backend = selection.preferred(current_target())  # "auto" would pass over a wrong one.
    doing(f"running the grouped matmul's {backend} backend")
    rows, width = (1024, 256) if jax.default_backend() == "cpu" else (16_384, 2048)
    sizes = np.array([share * (rows // 64) + bool(share) for share in _SHARES], np.int32)
    mesh = measure.local_mesh()

    def operands(seed: jax.Array) -> list[jax.Array]:
        # Small whole numbers, so that every sum is exact in any order.
        shapes = (rows, width), (len(sizes), width, width), (rows, width)
        keys = jax.random.split(jax.random.key(seed[0]), len(shapes))
        drawn = (jax.random.randint(*pair, -1, 2) for pair in zip(keys, shapes, strict=True))
        return [x.astype(jnp.bfloat16) for x in drawn]

    def one_by_one(x: jax.Array, matrices: jax.Array) -> jax.Array:
        *groups, rest = jnp.split(x, sizes.cumsum())
        products = [own @ matrix for own, matrix in zip(groups, matrices, strict=True)]
        return jnp.concatenate([*products, jnp.zeros_like(rest)])

    def ours(x: jax.Array, matrices: jax.Array, d_y: jax.Array) -> list[jax.Array]:
        matmul = functools.partial(grouped.matmul, sizes=jnp.asarray(sizes), backend=backend)
        y, backward = jax.vjp(matmul, x, matrices)
        return [y, *backward(d_y)]

    def is_right(arrays: list[jax.Array], results: list[jax.Array]) -> jax.Array:
        x, matrices, d_y = (array.astype(jnp.float32) for array in arrays)
        y, backward = jax.vjp(one_by_one, x, matrices)
        pairs = zip(results, [y, *backward(d_y)], strict=True)
        return jnp.array([(got == wanted.astype(got.dtype)).all() for got, wanted in pairs])[None]

    with jax.set_mesh(mesh):
        arrays = measure.on_each_device(operands, mesh)(measure.device_numbers(mesh))
        call = functools.partial(measure.on_each_device(ours, mesh), *arrays)
        right = np.asarray(measure.on_each_device(is_right, mesh)(arrays, call())).all(1)
        seconds = measure.seconds(call)
    tflops = 6 * int(sizes.sum()) * width**2 / seconds / 1e12
    detail = f"{backend}: {tflops:.3g} TFLOP/s on each device in bfloat16, over both passes"
    if not right.all():
        detail = f"{backend}: a wrong result on local device {np.flatnonzero(~right).tolist()}"
    figures = {"seconds": seconds, "tflops": tflops}
    yield Finding("experts", verdict(bool(right.all())), detail, figures)
