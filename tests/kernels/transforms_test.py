"""The op under JAX's transformations, and with wrong arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from maxtext_kernels import attention, cpu, masks

Q, K, V = np.random.default_rng(0).standard_normal((3, 4, 70, 2, 8), np.float32)
MASK = np.asarray(masks.packed(np.arange(70) // np.array([[9], [30], [64], [70]])))


def mapped(op, q, k, v):
    return jax.vmap(op, in_axes=(0, None, None, None))(jnp.stack([q, 2 * q]), k, v, MASK)


def scanned(op, q, k, v):
    layer = jax.checkpoint(lambda x, _: (x + op(x, k, v, MASK), None))
    return jax.lax.scan(layer, q, length=3)[0]


def sharded(op, q, k, v):
    mesh, spec = (
        Mesh(np.reshape(jax.devices(), (4, 2)), ("rows", "heads")),
        P("rows", None, "heads"),
    )
    specs = (spec, spec, spec, P("rows"))
    return jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=spec)(q, k, v, MASK)


def query_chunks(op, q, k, v):
    """Each device has half of the queries, and all share the keys."""

    def chunk(q, k, v):
        return op(q, k, v, MASK, offset=35 * jax.lax.axis_index("chunks"))

    mesh, spec = Mesh(jax.devices()[:2], ("chunks",)), P(None, "chunks")
    return jax.shard_map(chunk, mesh=mesh, in_specs=(spec, P(), P()), out_specs=spec)(q, k, v)


def traced_scale(op, q, k, v):
    return op(q, k, v, MASK, scale=jnp.mean(v**2))


@pytest.mark.parametrize("transform", [mapped, scanned, sharded, query_chunks, traced_scale])
def test_values_and_gradients_match_the_reference(transform):
    def results(backend):
        def loss(*qkv):
            out = transform(functools.partial(attention, backend=backend), *qkv)
            return jnp.sin(out).sum(), out

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(Q, K, V))

    for ours, theirs in zip(results("cpu"), results("reference"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, "batch, length, heads, size"),
        ({"v": V[:, :60]}, "k and v must match"),
        ({"q": np.repeat(Q[:, :, :1], 3, 2)}, "multiple"),
        ({"k": K[:, :60], "v": V[:, :60]}, "more queries than keys"),
        ({"q": Q.astype(np.float16)}, "float32 or all bfloat16"),
        (
            dict.fromkeys("qkv", np.zeros((4, 70, 1, 257), np.float32)) | {"backend": "cpu"},
            "up to 256",
        ),
        ({"mask": MASK[:, :60]}, "mask must be"),
        ({"mask": MASK > 0}, "int32"),
        ({"mask": MASK + 1, "backend": "reference"}, r"mask\[0, 63\] is 71"),
        ({"offset": 1}, "from 0 to 0"),
        ({"offset": 0.5}, "integer"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**{"q": Q, "k": K, "v": V, "mask": MASK} | change)


@pytest.mark.parametrize("value", [-(2**31), 0, 5, 71, 2**31 - 1])
def test_a_wrong_traced_mask_fails_at_run_time(value):
    mask = MASK.copy()
    mask[2, 5] = value
    with pytest.raises(Exception, match=rf"mask\[2, 5\] is {value}"):
        jax.jit(attention)(Q, K, V, mask).block_until_ready()


@pytest.mark.parametrize("offset", [-1, 61, 2**31 - 1])
def test_a_wrong_traced_offset_fails_at_run_time(offset):
    with pytest.raises(Exception, match="must be from 0 to 60"):
        jax.jit(attention)(Q[:, :10], K, V, offset=offset).block_until_ready()


def test_the_custom_call_checks_shapes_itself():
    with pytest.raises(Exception, match="v has the wrong shape"):
        cpu.attention(Q, K, V[:, :5], MASK, np.zeros(4, np.int32), 1.0).block_until_ready()


def test_no_rows_and_no_queries():
    assert attention(Q[:0], K[:0], V[:0]).shape == (0, 70, 2, 8)
    gradient = jax.grad(lambda k: attention(Q[:, :0], k, V).sum())(K)
    np.testing.assert_array_equal(gradient, np.zeros_like(K))
