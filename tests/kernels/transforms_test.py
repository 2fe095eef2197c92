"""The op under JAX's transformations, inside larger formulas, and with wrong arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from maxtext_kernels import attention, cpu, masks
from maxtext_kernels.dispatch import attend
from maxtext_kernels.operands import Masking, Options
from tests.kernels.forests import visible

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


def capped_window(op, q, k, v):
    def one(mask, depths):
        return op(q, k, v[..., :5], mask, soft_cap=0.8, window=4, depths=depths)

    both = np.stack([MASK, masks.tree(np.tile(np.r_[-1:39, 20, 40:69], (4, 1)))])
    return jax.vmap(one)(both, masks.depths(both))


def assert_same_values_and_gradients(ours, theirs, *arrays):
    def results(function):
        def loss(*arrays):
            out = function(*arrays)
            return jnp.sin(out).sum(), out

        return jax.tree.leaves(jax.jit(jax.grad(loss, range(len(arrays)), has_aux=True))(*arrays))

    for x, y in zip(results(ours), results(theirs), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    "transform", [mapped, scanned, sharded, query_chunks, traced_scale, capped_window]
)
def test_values_and_gradients_match_the_reference(transform):
    def transformed(backend):
        def op(*arguments, **keywords):
            out, logsumexp = attention(
                *arguments, **keywords, backend=backend, return_logsumexp=True
            )
            return out + 0.1 * logsumexp[..., None]

        return functools.partial(transform, op)

    assert_same_values_and_gradients(transformed("cpu"), transformed("reference"), Q, K, V)


def test_values_may_be_wider_than_keys():
    def in_halves(q, k, v):
        return jnp.concatenate([attention(q, k, half) for half in jnp.split(v, 2, -1)], -1)

    assert_same_values_and_gradients(attention, in_halves, Q[..., :4], K[..., :4], V)


def test_on_chains_a_window_needs_no_depths():
    by_depth = attention(Q, K, V, MASK, window=5, depths=masks.depths(MASK))
    np.testing.assert_array_equal(attention(Q, K, V, MASK, window=5), by_depth)
    np.testing.assert_array_equal(attention(Q, K, V, masks.window(MASK, 5)), by_depth)


def test_an_attention_sink_built_on_the_logsumexp_equals_the_dense_formula():
    def built_on_the_op(q, k, v, sink):
        out, logsumexp = attention(q, k, v, MASK, scale=0.4, return_logsumexp=True)
        return out * jax.nn.sigmoid(logsumexp - sink)[..., None]

    def dense(q, k, v, sink):
        """The sink is one more column of scores, with no value."""
        seen = np.stack([visible(row) for row in MASK])[:, :, None]
        scores = jnp.where(seen, 0.4 * jnp.einsum("BTHD,BSHD->BTHS", q, k), -jnp.inf)
        column = jnp.broadcast_to(sink[:, None], (*q.shape[:3], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, column], -1))
        return jnp.einsum("BTHS,BSHD->BTHD", weights[..., :-1], v)

    assert_same_values_and_gradients(built_on_the_op, dense, Q, K, V, np.float32([-0.5, 2]))


def test_two_halves_of_the_keys_merged_by_their_logsumexps_equal_the_whole():
    def merged(q, k, v):
        near, near_logsumexp = attention(q, k[:, 35:], v[:, 35:], return_logsumexp=True)
        # Each query sees the whole first half, as a single query at its last position does.
        far, far_logsumexp = jax.vmap(
            lambda one: attention(one, k[:, :35], v[:, :35], return_logsumexp=True), 1, 1
        )(q[:, :, None])
        share = jax.nn.sigmoid(near_logsumexp - far_logsumexp[:, :, 0])[..., None]
        return share * near + (1 - share) * far[:, :, 0]

    assert_same_values_and_gradients(merged, attention, Q[:, 35:], K, V)


def test_asking_for_the_logsumexp_changes_no_bit_of_the_output_or_its_gradients():
    def results(op):
        out, backward = jax.vjp(op, Q, K, V)
        return out, *backward(Q)

    alone = results(lambda *qkv: attention(*qkv, MASK))
    beside = results(lambda *qkv: attention(*qkv, MASK, return_logsumexp=True)[0])
    np.testing.assert_array_equal(alone, beside)


def test_named_operands_pass_through_jit_and_a_causal_promise_keeps_the_mask():
    masking = Masking(MASK, np.int32([0, 7, 30, 60]), is_causal=True)
    assert len(jax.tree.leaves(masking)) == 2
    assert {Options(np.array(0.5)), Options(0.5)} == {Options(0.5)}
    ours = jax.jit(attend)(Q[:, :10], K, V, masking, Options(0.5))
    np.testing.assert_array_equal(
        ours, attention(Q[:, :10], K, V, MASK, scale=0.5, offset=masking.offset)
    )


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
        ({"v": V[..., :0]}, "v's head size must be at least 1"),
        ({"soft_cap": -1.0}, "soft_cap must be positive"),
        ({"window": 0}, "at least 1 token"),
        ({"window": 3, "mask": MASK + 1}, r"mask\[0, 63\] is 71"),
        ({"depths": MASK}, "depths need a window"),
        ({"window": 3, "depths": MASK[:, :60]}, "depths must be"),
        ({"window": 3, "depths": -MASK}, "cannot be negative"),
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
        masking = Masking(MASK, np.zeros(4, np.int32))
        jax.block_until_ready(cpu.attention(Q, K, V[:, :5], masking, Options(1.0)))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_no_rows_and_no_queries(backend):
    out, logsumexp = attention(Q[:0], K[:0], V[:0], backend=backend, return_logsumexp=True)
    assert (out.shape, logsumexp.shape) == ((0, 70, 2, 8), (0, 70, 2))
    gradient = jax.grad(lambda k: attention(Q[:, :0], k, V, backend=backend).sum())(K)
    np.testing.assert_array_equal(gradient, np.zeros_like(K))
