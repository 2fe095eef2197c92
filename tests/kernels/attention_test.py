"""The C++ kernel against attention in float64, on every instruction set of this machine."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_kernels import attention, cpu, masks, reference
from tests.kernels.forests import random_parents, visible

KERNELS = {
    name: functools.partial(cpu.attention, instruction_set=name) for name in cpu.INSTRUCTION_SETS
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def operands(rng, batch, queries, keys, heads, kv_heads, size):
    """q, k, v and the gradient of the output."""
    like_q, like_k = (batch, queries, heads, size), (batch, keys, kv_heads, size)
    return [rng.standard_normal(shape, np.float32) for shape in (like_q, like_k, like_k, like_q)]


def exact(q, k, v, d_out, mask, offset, scale):
    """The output and three gradients, by the textbook's formulas in float64."""
    group = q.shape[2] // k.shape[2]
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    seen = np.stack([visible(m)[o : o + q.shape[2]] for m, o in zip(mask, offset, strict=True)])
    scores = np.where(seen[:, None], q @ k.mT * scale, -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    d_p = d_out @ v.mT
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True)) * scale
    shared = [x.reshape(len(x), -1, group, *x.shape[2:]) for x in (d_scores.mT @ q, p.mT @ d_out)]
    return [x.swapaxes(1, 2) for x in (p @ v, d_scores @ k, *(x.sum(2) for x in shared))]


@functools.partial(jax.jit, static_argnums=(0, 7))
def computed(kernel, q, k, v, d_out, mask, offset, scale):
    out, backward = jax.vjp(lambda *qkv: kernel(*qkv, mask, offset, scale), q, k, v)
    return out, *backward(d_out)


def check(kernel, arrays, mask, offset=0, scale=None, tolerance=2e-5):
    offset = np.broadcast_to(np.int32(offset), len(mask))
    scale = scale or arrays[0].shape[-1] ** -0.5
    results = computed(kernel, *arrays, mask, offset, scale)
    expected = exact(*arrays, mask, offset, scale)
    for name, ours, theirs in zip(["out", "d_q", "d_k", "d_v"], results, expected, strict=True):
        assert ours.dtype == arrays[0].dtype
        ours = np.asarray(ours, np.float64)
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance, err_msg=name)


@every_kernel
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    batch=st.integers(1, 3),
    keys=st.integers(1, 400),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
    size=st.integers(1, 256),
    turn=st.sampled_from([0, 0.01, 0.05, 0.5]),
    fewer_queries=st.booleans(),
)
def test_random_forests(kernel, seed, batch, keys, heads, size, turn, fewer_queries):
    rng = np.random.default_rng(seed)
    queries = rng.integers(1, keys + 1) if fewer_queries else keys
    mask = masks.tree([random_parents(rng, keys, turn) for _ in range(batch)])
    offset = rng.integers(0, keys - queries + 1, batch)
    check(kernel, operands(rng, batch, queries, keys, *heads, size), mask, offset)


@every_kernel
@pytest.mark.parametrize(
    ("length", "size"), [(1, 1), (63, 256), (64, 17), (65, 65), (129, 200), (1100, 130), (3001, 64)]
)
def test_chains_of_awkward_sizes(kernel, length, size):
    arrays = operands(np.random.default_rng(0), 1, length, length, 2, 1, size)
    check(kernel, arrays, masks.causal(1, length))


@every_kernel
@pytest.mark.parametrize("kind", ["window", "packed", "tree"])
def test_long_sparse_rows_where_tasks_hold_many_tiles(kernel, kind):
    rng, length = np.random.default_rng(1), 1500
    mask = {
        "window": masks.window(masks.causal(2, length), 100),
        "packed": masks.packed(np.cumsum(rng.random((2, length)) < 0.004, axis=1)),
        "tree": masks.tree([random_parents(rng, length, 0.005) for _ in range(2)]),
    }[kind]
    check(kernel, operands(rng, 2, length, length, 3, 3, 24), np.asarray(mask))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("size", [7, 64, 100, 201])
def test_bfloat16_is_rounded_no_more_than_its_products_need(name, size):
    kernel, rng = KERNELS[name], np.random.default_rng(2)
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in operands(rng, 2, 500, 700, 4, 2, size)]
    mask = masks.tree([random_parents(rng, 700, 0.005) for _ in range(2)])
    check(kernel, arrays, mask, offset=[0, 133], tolerance=2**-6)
    offset = np.array([0, 133], np.int32)
    narrow = computed(kernel, *arrays, mask, offset, 0.1)
    wide = computed(kernel, *(x.astype(jnp.float32) for x in arrays), mask, offset, 0.1)
    for index in (0, 3):  # d_q and d_k also depend on the rounded output.
        rounded = wide[index].astype(jnp.bfloat16)
        if name == "avx512_bf16":
            # It rounds the probabilities too. Two like errors add up to sqrt(2) of one.
            ours, once = (jnp.linalg.norm(x - wide[index]) for x in (narrow[index], rounded))
            assert ours < 1.5 * once
        else:
            np.testing.assert_array_equal(narrow[index], rounded)


@every_kernel
@pytest.mark.parametrize("length", [64, 192, 704])
def test_scores_near_minus_100_and_a_row_of_padding(kernel, length):
    q, k, v, d_out = operands(np.random.default_rng(3), 2, length, length, 1, 1, 16)
    # Sixteenths make each score exact in float32, so what is left is the softmax's own error.
    q, k = np.round(q * 4) / 16, np.round(k * 4) / 16
    q[..., 0], k[..., 0] = 100, -1
    mask = np.stack([np.full(length, length), np.arange(length) + 1]).astype(np.int32)
    offset = np.zeros(2, np.int32)
    results = computed(kernel, q, k, v, d_out, mask, offset, 1.0)
    for ours, theirs in zip(results, exact(q, k, v, d_out, mask, offset, 1.0), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), rtol=0)


def test_the_dense_reference_is_right():
    rng = np.random.default_rng(4)
    mask = masks.tree([random_parents(rng, 90) for _ in range(2)])
    check(reference.attention, operands(rng, 2, 50, 90, 4, 2, 12), mask, offset=[3, 40])


def test_the_defaults_are_those_of_jax():
    q, k, v, _ = operands(np.random.default_rng(5), 2, 70, 70, 4, 2, 16)
    expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    np.testing.assert_allclose(attention(q, k, v), expected, atol=2e-5)
    np.testing.assert_allclose(attention(q[:, -3:], k, v), expected[:, -3:], atol=2e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("first_parent", [-1, 9], ids=["documents", "siblings"])
def test_changing_one_branch_leaves_the_other_alone(backend, first_parent):
    parents = np.arange(-1, 199)
    parents[[10, 90]] = first_parent
    arrays = operands(np.random.default_rng(6), 1, 200, 200, 2, 2, 8)[:3]
    before = np.array(attention(*arrays, masks.tree([parents]), backend=backend))
    for x in arrays:
        x[:, 10:90] += 5
    after = attention(*arrays, masks.tree([parents]), backend=backend)
    np.testing.assert_array_equal(before[:, 90:], after[:, 90:])
    assert not np.allclose(before[:, 10:90], after[:, 10:90])


def test_empty_tiles_are_never_read():
    """A masked NaN would spread through 0 * NaN, unless its tile is skipped."""
    arrays = operands(np.random.default_rng(7), 1, 256, 256, 1, 1, 8)
    for x in arrays:
        x[:, 64:128] = np.nan
    mask = masks.packed(np.arange(256)[None] // 64)
    for result in computed(cpu.attention, *arrays, mask, np.zeros(1, np.int32), 1.0):
        assert np.isnan(result[:, 64:128]).all()
        assert np.isfinite(np.delete(result, slice(64, 128), axis=1)).all()


def test_memory_is_linear_in_length():
    q = jax.ShapeDtypeStruct((1, 40_960, 2, 64), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *qkv: attention(*qkv).sum(), argnums=(0, 1, 2)))
    memory = gradient.lower(q, q, q).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * q.size * 4


DIGEST = """
import hashlib, jax, numpy as np
from maxtext_kernels import attention
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2100, 2, 32), np.float32)
out, backward = jax.vjp(attention, q, k[:, :, :1], v[:, :, :1])
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in (out, *backward(q)))).hexdigest())
"""


def test_the_bits_do_not_depend_on_the_number_of_threads():
    def digest(threads):  # XLA sizes its pool by NPROC.
        variables = {"NPROC": threads, "PJRT_NPROC": threads, "JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.check_output([sys.executable, "-c", DIGEST], env=os.environ | variables)

    assert digest("1") == digest("2") == digest("7")
